import { useRef } from "react";
import type { ConversationInfo } from "../api";
import { useConversation } from "../hooks/useConversation";
import { useDraft } from "../hooks/useDraft";
import { Activity } from "./Activity";
import { Composer } from "./Composer";
import { Header } from "./Header";
import { MessageLog } from "./MessageLog";
import { MessageView } from "./MessageView";
import { Welcome } from "./Welcome";

type Props = {
  id: string;
  info: ConversationInfo | undefined;
  isScripted: boolean;
  isOffline: boolean;
  onStreamEnd: () => void;
};

export function Conversation({ id, info, isScripted, isOffline, onStreamEnd }: Props) {
  const composerRef = useRef<HTMLTextAreaElement>(null);
  const [draft, setDraft] = useDraft(id);
  const { messages, isLoaded, isRunning, error, sendText, sendDecision, stopRun } = useConversation({
    id,
    version: info && `${info.updated} ${info.status}`,
    onStreamEnd,
    setDraft,
  });
  const lastMessage = messages.at(-1);
  const notice = error ?? (isOffline ? "The server could not be reached. Reconnecting…" : undefined);

  /** The activated button is about to disappear. On a touch screen, focus would open the keyboard. */
  function focusComposer() {
    if (!matchMedia("(pointer: coarse)").matches) composerRef.current?.focus();
  }

  return (
    <main>
      <Header title={info?.title ?? "New conversation"} messages={messages} isScripted={isScripted} />
      <MessageLog isBusy={isRunning} promptCount={messages.filter(({ role }) => role === "user").length}>
        {isLoaded && !lastMessage && (
          <Welcome
            isScripted={isScripted}
            onSelect={(prompt) => {
              sendText(prompt);
              focusComposer();
            }}
          />
        )}
        {messages.map((message) => (
          <MessageView
            key={message.id}
            message={message}
            isLatest={message === lastMessage}
            onDecision={(approvalId, approved) => {
              sendDecision(approvalId, approved);
              focusComposer();
            }}
          />
        ))}
        {isRunning && !notice && <Activity delay={lastMessage?.metadata?.delay} />}
      </MessageLog>
      <footer>
        {notice && (
          <p className="notice" data-tone="danger" role="alert">
            {notice}
          </p>
        )}
        <Composer
          ref={composerRef}
          draft={draft}
          isRunning={isRunning}
          hint={getHint(!isRunning && lastMessage?.metadata?.status === "paused", isScripted)}
          onDraftChange={setDraft}
          onSend={() => {
            sendText(draft);
            setDraft("");
            focusComposer();
          }}
          onStop={() => {
            stopRun();
            focusComposer();
          }}
        />
      </footer>
    </main>
  );
}

function getHint(isPaused: boolean, isScripted: boolean): string {
  if (isPaused) return "Sending a new message cancels the pending approval.";
  return isScripted
    ? "Replies are scripted and the cost is simulated."
    : "Claude can make mistakes. Review each email.";
}
