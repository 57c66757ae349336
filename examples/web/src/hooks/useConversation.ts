import { useChat } from "@ai-sdk/react";
import { generateId, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { useEffect, useRef, useState } from "react";
import { cancelRun, describeError, fetchMessages, type Message, transport } from "../api";

const RETRY_DELAY_MS = 1000;

type Options = {
  id: string;
  /** Changes whenever the stored conversation does. */
  version: string | undefined;
  onStreamEnd: () => void;
  /** Restores the text of a message that the server did not acknowledge. */
  setDraft: (update: (draft: string) => string) => void;
};

/** `useChat`, synchronized with the server's copy of the conversation whenever no stream is open. */
export function useConversation({ id, version, onStreamEnd, setDraft }: Options) {
  const [isLoaded, setIsLoaded] = useState(false);
  const [loadError, setLoadError] = useState<string>();
  const [actionError, setActionError] = useState<string>();
  const unacknowledged = useRef<{ id: string; text: string }>(undefined);
  const lastError = useRef<Error>(undefined);

  const { messages, status, setMessages, sendMessage, resumeStream, addToolApprovalResponse } = useChat<Message>({
    id,
    transport,
    throttle: 50,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onError: (error) => (lastError.current = error),
    onFinish({ messages, isError }) {
      // Other errors need no notice: a failed run has its error in the metadata, and a dropped stream reconnects.
      const lastMessage = messages.at(-1);
      const sent = unacknowledged.current;
      if (isError && sent && lastMessage?.id === sent.id) {
        setMessages(messages.slice(0, -1));
        setActionError(`Your message was not sent. ${describeError(lastError.current)}`);
        setDraft((draft) => (draft ? `${sent.text}\n${draft}` : sent.text));
      } else {
        if (messages.some((message) => message.id === sent?.id)) unacknowledged.current = undefined;
        if (isError && lastMessage?.metadata?.status === "paused") {
          setActionError(`Your decision was not confirmed. ${describeError(lastError.current)}`);
        }
      }
      onStreamEnd();
    },
  });
  const isStreaming = status === "submitted" || status === "streaming";

  useEffect(() => {
    if (isStreaming) return;
    const controller = new AbortController();

    async function synchronizeMessages() {
      try {
        const storedMessages = await fetchMessages(id, controller.signal);
        setMessages(storedMessages);
        setIsLoaded(true);
        setLoadError(undefined);
        const sent = unacknowledged.current;
        if (sent && storedMessages.some((message) => message.id === sent.id)) {
          // Only the response was lost. Clear the restored text, so that it is not sent twice.
          unacknowledged.current = undefined;
          setActionError(undefined);
          setDraft((draft) => (draft === sent.text ? "" : draft));
        }
        const runStatus = storedMessages.at(-1)?.metadata?.status;
        if (runStatus === "running" || runStatus === "interrupted") void resumeStream();
      } catch (error) {
        if (controller.signal.aborted) return;
        setLoadError(`${describeError(error)} Reconnecting…`);
        timer = setTimeout(synchronizeMessages, RETRY_DELAY_MS);
      }
    }

    let timer = setTimeout(synchronizeMessages, status === "error" ? RETRY_DELAY_MS : 0);
    return () => {
      clearTimeout(timer);
      controller.abort();
    };
  }, [id, version, status, isStreaming, setDraft, setMessages, resumeStream]);

  function sendText(text: string) {
    // The failed request may have arrived. ChatApp ignores a repeated id, so resending cannot start a second run.
    if (unacknowledged.current?.text !== text) unacknowledged.current = { id: generateId(), text };
    setActionError(undefined);
    void sendMessage({ id: unacknowledged.current.id, role: "user", parts: [{ type: "text", text }] });
  }

  function sendDecision(approvalId: string, approved: boolean) {
    setActionError(undefined);
    void addToolApprovalResponse({ id: approvalId, approved });
  }

  /** `useChat`'s own `stop` would only disconnect, and the run would continue. */
  function stopRun() {
    setActionError(undefined);
    cancelRun(id).catch((error) => setActionError(`The reply was not stopped. ${describeError(error)}`));
  }

  const isRunning = isStreaming || messages.at(-1)?.metadata?.status === "running";
  return { messages, isLoaded, isRunning, error: actionError ?? loadError, sendText, sendDecision, stopRun };
}
