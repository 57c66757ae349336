const SUGGESTIONS = [
  { prompt: "Order 17 arrived broken. Please apologize.", description: "Drafts an email and waits for your approval" },
  { prompt: "Where is order 18?", description: "Runs a tool that reports its progress" },
];
const SCRIPTED_SUGGESTION = {
  prompt: "Simulate a rate limit.",
  description: "Waits, retracts a dropped reply and retries",
};

export function Welcome({ isScripted, onSelect }: { isScripted: boolean; onSelect: (prompt: string) => void }) {
  return (
    <section className="welcome">
      <h2>How can I help?</h2>
      <p>I can look up orders, track parcels and draft emails.</p>
      {(isScripted ? [...SUGGESTIONS, SCRIPTED_SUGGESTION] : SUGGESTIONS).map(({ prompt, description }) => (
        <button key={prompt} onClick={() => onSelect(prompt)}>
          {prompt}
          <small>{description}</small>
        </button>
      ))}
    </section>
  );
}
