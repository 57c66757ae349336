import type { Status } from "../toolStatus";

export function Badge({ label, tone }: Status) {
  return (
    <span className="badge" data-tone={tone}>
      {label}
    </span>
  );
}
