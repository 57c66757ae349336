import { useEffect, useState } from "react";

/** The unsent text of one conversation. It survives a reload and a switch to another conversation. */
export function useDraft(conversationId: string) {
  const storageKey = `draft:${conversationId}`;
  const [draft, setDraft] = useState(() => sessionStorage.getItem(storageKey) ?? "");

  useEffect(() => {
    try {
      if (draft) sessionStorage.setItem(storageKey, draft);
      else sessionStorage.removeItem(storageKey);
    } catch {
      // The storage quota is exceeded. The draft remains in memory.
    }
  }, [storageKey, draft]);

  return [draft, setDraft] as const;
}
