import type { Metadata } from "../api";

const DELAY_LABELS: Record<string, string> = {
  rate_limit: "Waiting for the rate limit",
  overload: "The model is overloaded. Waiting to retry",
};

export function Activity({ delay }: { delay: Metadata["delay"] | undefined }) {
  return (
    <p className="activity" role="status">
      {delay ? `${DELAY_LABELS[delay.reason] ?? "Waiting to retry"} (about ${Math.ceil(delay.seconds)} s)` : "Working…"}
    </p>
  );
}
