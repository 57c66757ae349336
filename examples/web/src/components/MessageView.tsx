import { isToolUIPart } from "ai";
import type { Message } from "../api";
import { Markdown } from "./Markdown";
import { type DecisionHandler, ToolCall } from "./ToolCall";

type Props = { message: Message; isLatest: boolean; onDecision: DecisionHandler };

export function MessageView({ message: { role, parts, metadata }, isLatest, onDecision }: Props) {
  if (role === "user") {
    return (
      <article className="message user" aria-label="You">
        {parts.map((part) => (part.type === "text" ? part.text : "")).join("\n")}
      </article>
    );
  }
  return (
    <article className="message assistant" aria-label="Assistant">
      {parts.map((part, index) => {
        if (isToolUIPart(part)) {
          return <ToolCall key={part.toolCallId} part={part} isLatest={isLatest} onDecision={onDecision} />;
        }
        if (part.type === "text") return <Markdown key={index} text={part.text} />;
        if (part.type !== "reasoning" || !part.text) return null;
        return (
          <details key={index} className="reasoning">
            <summary>Thinking</summary>
            {part.text}
          </details>
        );
      })}
      {metadata?.status === "stopped" && (
        <p className="notice" data-tone="neutral">
          You stopped this reply.
        </p>
      )}
      {metadata?.error && (
        <p className="notice" data-tone="danger">
          {metadata.error}
        </p>
      )}
    </article>
  );
}
