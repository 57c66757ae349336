import { generateId } from "ai";
import { useSyncExternalStore } from "react";

function subscribeToHash(onChange: () => void) {
  addEventListener("hashchange", onChange);
  return () => removeEventListener("hashchange", onChange);
}

function getOrCreateId(): string {
  if (!/^#[\w-]{1,64}$/.test(location.hash)) history.replaceState(null, "", `#${generateId()}`);
  return location.hash.slice(1);
}

/** The id is in the URL before the first message is sent, so a reload always returns to the same conversation. */
export function useConversationId(): string {
  return useSyncExternalStore(subscribeToHash, getOrCreateId);
}
