import type { Message } from "../api";
import { Badge } from "./Badge";
import { Icon } from "./Icon";

const COST_FORMAT = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", minimumFractionDigits: 4 });

function formatCost(messages: Message[]): string {
  const costs = messages.flatMap(({ metadata }) => (metadata ? [metadata.costUsd] : []));
  if (costs.includes(null)) return "Cost unknown";
  return `${COST_FORMAT.format(costs.reduce((total, cost) => total + Number(cost), 0))} so far`;
}

export function Header({ title, messages, isScripted }: { title: string; messages: Message[]; isScripted: boolean }) {
  return (
    <header>
      <title>{`${title} · Help desk`}</title>
      <button className="menu-button" popoverTarget="sidebar" aria-label="Conversations">
        <Icon name="menu" />
      </button>
      <div>
        <h1 className="truncated">{title}</h1>
        {isScripted && <Badge label="Scripted model" tone="neutral" />}
        <span
          className="cost"
          title={isScripted ? "Simulated: the scripted model is not billed" : "Estimated from list prices"}
        >
          {formatCost(messages)}
        </span>
      </div>
    </header>
  );
}
