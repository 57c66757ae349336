import { useConversationId } from "../hooks/useConversationId";
import { useOverview } from "../hooks/useOverview";
import { Conversation } from "./Conversation";
import { Sidebar } from "./Sidebar";

export function App() {
  const id = useConversationId();
  const { overview, isOffline, refreshOverview } = useOverview();
  const conversations = overview?.conversations ?? [];
  return (
    <>
      <Sidebar conversations={conversations} currentId={id} />
      <Conversation
        key={id}
        id={id}
        info={conversations.find((conversation) => conversation.id === id)}
        isScripted={overview?.isScripted ?? false}
        isOffline={isOffline}
        onStreamEnd={refreshOverview}
      />
    </>
  );
}
