import type { KeyboardEvent, Ref, SubmitEvent } from "react";
import { Icon } from "./Icon";

type Props = {
  ref: Ref<HTMLTextAreaElement>;
  draft: string;
  isRunning: boolean;
  hint: string;
  onDraftChange: (draft: string) => void;
  onSend: () => void;
  onStop: () => void;
};

export function Composer({ ref, draft, isRunning, hint, onDraftChange, onSend, onStop }: Props) {
  const canSend = !isRunning && draft.trim() !== "";

  function submitDraft(event: SubmitEvent | KeyboardEvent) {
    event.preventDefault();
    if (canSend) onSend();
  }

  function handleKeyDown(event: KeyboardEvent) {
    if (event.nativeEvent.isComposing) return; // Enter and Escape belong to the input method editor.
    if (event.key === "Enter" && !event.shiftKey) submitDraft(event);
    if (event.key === "Escape" && isRunning) onStop();
  }

  return (
    <form className="composer" onSubmit={submitDraft}>
      <div className="composer-field">
        <textarea
          ref={ref}
          name="message"
          aria-label="Message"
          aria-describedby="composer-hint"
          placeholder="Ask about an order"
          enterKeyHint="send"
          rows={1}
          autoFocus
          value={draft}
          onChange={(event) => onDraftChange(event.target.value)}
          onKeyDown={handleKeyDown}
        />
        {isRunning ? (
          <button key="stop" type="button" onClick={onStop}>
            <Icon name="stop" /> Stop
          </button>
        ) : (
          <button key="send" className="primary" disabled={!canSend}>
            <Icon name="send" /> Send
          </button>
        )}
      </div>
      <p id="composer-hint">{hint}</p>
    </form>
  );
}
