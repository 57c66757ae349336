import { APICallError, DefaultChatTransport, type UIMessage } from "ai";

export type RunStatus = "running" | "paused" | "finished" | "failed" | "stopped" | "interrupted";

/** The metadata that ChatApp attaches to each assistant message. */
export type Metadata = {
  status: RunStatus;
  costUsd: string | null;
  delay: { reason: string; seconds: number } | null;
  error: string | null;
};

export type Message = UIMessage<Metadata>;
export type ConversationInfo = { id: string; title: string; status: RunStatus; updated: string };
export type Overview = { isScripted: boolean; conversations: ConversationInfo[] };

const CHAT_URL = "/api/vercel";

export const transport = new DefaultChatTransport<Message>({
  api: CHAT_URL,
  // The server has the history, so upload only the new message or the decisions.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
    body: { id, messages: messages.slice(-1), trigger, messageId },
  }),
});

async function sendRequest(url: string, options?: RequestInit): Promise<Response> {
  const response = await fetch(url, options);
  if (response.ok) return response;
  throw new APICallError({ message: await response.text(), url, statusCode: response.status, requestBodyValues: {} });
}

export async function fetchOverview(): Promise<Overview> {
  return (await sendRequest("/api/overview")).json();
}

export async function fetchMessages(id: string, signal: AbortSignal): Promise<Message[]> {
  return (await sendRequest(`${CHAT_URL}/${id}/messages`, { signal })).json();
}

export async function cancelRun(id: string): Promise<void> {
  const headers = { "content-type": "application/json" };
  await sendRequest(`${CHAT_URL}/${id}/cancel`, { method: "POST", headers, body: "{}" });
}

/** Returns a sentence for a failed request. ChatApp's errors are sentences; a proxy's may be HTML or JSON. */
export function describeError(error: unknown): string {
  if (!APICallError.isInstance(error)) return "The server could not be reached.";
  return /^[A-Za-z].{0,300}\.$/.test(error.message)
    ? error.message
    : `The server responded with HTTP ${error.statusCode}.`;
}
