import type { DynamicToolUIPart, ToolUIPart } from "ai";

export type ToolPart = ToolUIPart | DynamicToolUIPart;
export type Status = { label: string; tone: "neutral" | "active" | "success" | "warning" | "danger"; note?: string };

type Progress = { message?: string | null; done?: number | null; total?: number | null };

const NOT_RUN: Status = { label: "Not run", tone: "neutral" };

/** `isLatest` is false once a newer prompt exists, which supersedes the part's pending approval. */
export function getToolStatus(part: ToolPart, isLatest: boolean): Status {
  switch (part.state) {
    case "input-streaming":
      return { label: "Writing", tone: "active" };
    case "input-available":
      return { label: "In progress", tone: "active" };
    case "approval-requested":
      return isLatest ? { label: "Needs approval", tone: "warning" } : NOT_RUN;
    case "approval-responded":
      if (part.approval.isAutomatic) return { label: "Waiting", tone: "neutral" };
      return part.approval.approved ? { label: "Approved", tone: "active" } : { label: "Denied", tone: "neutral" };
    case "output-available":
      if (!part.preliminary) return { label: "Done", tone: "success" };
      return { label: "In progress", tone: "active", note: describeProgress(part.output as Progress) };
    case "output-denied":
      return { label: "Denied", tone: "neutral" };
    case "output-error":
      if (part.toolMetadata?.outcome === "not_run") return NOT_RUN;
      if (part.toolMetadata?.outcome === "outcome_unknown") {
        const note = "This call was interrupted after it started. Check whether it took effect before you repeat it.";
        return { label: "Outcome unknown", tone: "warning", note };
      }
      return { label: "Failed", tone: "danger", note: part.errorText };
  }
}

function describeProgress({ message, done, total }: Progress): string {
  return [message, total ? `${done ?? 0} of ${total} done` : ""].filter(Boolean).join(" · ");
}
