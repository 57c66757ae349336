import { getToolName } from "ai";
import { getToolStatus, type ToolPart } from "../toolStatus";
import { Badge } from "./Badge";
import { FieldList } from "./FieldList";
import { Icon } from "./Icon";

export type DecisionHandler = (approvalId: string, approved: boolean) => void;

const TITLES: Record<string, string> = {
  find_order: "Look up order",
  track_parcel: "Track parcel",
  send_email: "Send email",
};

export function ToolCall({
  part,
  isLatest,
  onDecision,
}: {
  part: ToolPart;
  isLatest: boolean;
  onDecision: DecisionHandler;
}) {
  const name = getToolName(part);
  const status = getToolStatus(part, isLatest);
  const approvalId = isLatest && part.state === "approval-requested" ? part.approval.id : undefined;
  const fields: [string, unknown][] = typeof part.input === "object" ? Object.entries(part.input ?? {}) : [];
  if (part.state === "output-available" && !part.preliminary) fields.push(["result", part.output]);
  return (
    <section className="tool-call" data-tool={name} data-tone={status.tone}>
      <details open={name === "send_email" || approvalId !== undefined}>
        <summary>
          <Icon name="chevron" />
          <strong>{TITLES[name] ?? name}</strong>
          <Badge {...status} />
        </summary>
        <FieldList fields={fields} />
      </details>
      {status.note && <footer>{status.note}</footer>}
      {approvalId !== undefined && (
        <footer>
          <span>This runs only if you approve it.</span>
          <button onClick={() => onDecision(approvalId, false)}>Deny</button>
          <button className="primary" onClick={() => onDecision(approvalId, true)}>
            Approve
          </button>
        </footer>
      )}
    </section>
  );
}
