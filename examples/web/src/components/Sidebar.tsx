import { useRef } from "react";
import type { ConversationInfo } from "../api";
import { Badge } from "./Badge";
import { Icon } from "./Icon";

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});

export function Sidebar({ conversations, currentId }: { conversations: ConversationInfo[]; currentId: string }) {
  const sidebarRef = useRef<HTMLElement>(null);
  const closeSidebar = () => sidebarRef.current?.togglePopover(false);
  return (
    <nav ref={sidebarRef} id="sidebar" className="sidebar" popover="auto" aria-label="Conversations">
      <header>
        <h2>Help desk</h2>
        <button className="menu-button" aria-label="Close" onClick={closeSidebar}>
          <Icon name="close" />
        </button>
      </header>
      <a className="button" href="#" onClick={closeSidebar}>
        <Icon name="plus" /> New conversation
      </a>
      <ul>
        {conversations.map(({ id, title, status, updated }) => (
          <li key={id}>
            <a href={`#${id}`} aria-current={id === currentId ? "page" : undefined} onClick={closeSidebar}>
              <span className="truncated">{title}</span>
              <small>
                <time dateTime={updated}>{TIME_FORMAT.format(new Date(updated))}</time>
                {status === "paused" && <Badge label="Needs approval" tone="warning" />}
                {status === "running" && <Badge label="Running" tone="active" />}
                {status === "interrupted" && <Badge label="Interrupted" tone="neutral" />}
              </small>
            </a>
          </li>
        ))}
      </ul>
    </nav>
  );
}
