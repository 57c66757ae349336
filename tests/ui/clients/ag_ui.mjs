// Drives AG-UI's `HttpAgent`: `node ag_ui.mjs URL SCENARIO`.
import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";
import { openGate, runScenario, url, waitUntil } from "./support.mjs";

function createAgent(text) {
  const initialMessages = text ? [{ id: "m1", role: "user", content: text }] : [];
  return new HttpAgent({ url: `${url}/api/ag-ui`, threadId: "c1", initialMessages });
}

async function runAgent(agent, parameters, subscriber) {
  let outcome, error;
  await agent.runAgent(parameters, {
    onRunFinishedEvent: ({ event }) => void (outcome = event.outcome),
    onRunErrorEvent: ({ event }) => void (error = new Error(event.message)),
    ...subscriber,
  });
  assert.ifError(error);
  return outcome;
}

function getText(agent, role = "assistant") {
  return agent.messages.filter((message) => message.role === role).map((message) => message.content ?? "").join("");
}

function hasPartialCall(agent) {
  return agent.messages.some((message) => message.toolCalls?.some((call) => /"note[^}]*$/.test(call.function.arguments)));
}

function resolveInterrupt(interrupt, payload) {
  return { interruptId: interrupt.id, status: "resolved", payload };
}

async function assertEqualsStored(agent) {
  const getSortKey = (message) => (message.role === "tool" ? message.id : "");
  const normalize = (messages) =>
    messages
      .filter((message) => message.role !== "reasoning" || message.content)
      // The results of one step are in the order of their arrival, so results are compared by id.
      .toSorted((first, second) => getSortKey(first).localeCompare(getSortKey(second)))
      .map(({ id, role, content, toolCalls }) => ({
        id,
        role,
        content: content || "",
        calls: toolCalls?.map((call) => [call.id, call.function.name, JSON.parse(call.function.arguments)]),
      }));
  const reloaded = createAgent();
  await runAgent(reloaded);
  assert.deepEqual(normalize(agent.messages), normalize(reloaded.messages));
}

await runScenario({
  async streaming() {
    const agent = createAgent("Go.");
    const finished = runAgent(agent);
    await waitUntil(() => hasPartialCall(agent));
    await openGate();
    assert.deepEqual(await finished, { type: "success" });
    assert.deepEqual(agent.messages.map((message) => message.role), ["user", "reasoning", "assistant", "tool", "assistant"]);
    await assertEqualsStored(agent);
    agent.addMessage({ id: "m2", role: "user", content: "Thanks." });
    await runAgent(agent);
    assert.equal(getText(agent), "Saving. Done.Welcome.");
    await assertEqualsStored(agent);
  },

  async retraction() {
    const agent = createAgent("Go.");
    const finished = runAgent(agent);
    await waitUntil(() => getText(agent).includes("Wrong.") && hasPartialCall(agent));
    await openGate();
    await finished;
    assert.equal(getText(agent), "Kept. Right.");
    assert.doesNotMatch(JSON.stringify(agent.messages), /Wrong/);
    await assertEqualsStored(agent);
  },

  async approval() {
    const agent = createAgent("Go.");
    const { interrupts } = await runAgent(agent);
    assert.deepEqual(interrupts[0].metadata.arguments, { to: "bob", urgent: false });
    await assertEqualsStored(agent);
    const resume = [
      resolveInterrupt(interrupts[0], { approved: true }),
      resolveInterrupt(interrupts[1], { approved: false, reason: "No." }),
    ];
    for (let attempt = 0; attempt < 2; attempt++) {
      assert.deepEqual(await runAgent(agent, { resume }), { type: "success" });
      const results = agent.messages.filter((message) => message.role === "tool");
      assert.deepEqual(results.map((result) => result.metadata.outcome).sort(), ["denied", "succeeded"]);
    }
    assert.equal(getText(agent), "Done.");
    await assertEqualsStored(agent);
  },

  async child_approval() {
    const agent = createAgent("Go.");
    let outcome = await runAgent(agent);
    for (const to of ["bob", "eve"]) {
      const [interrupt] = outcome.interrupts;
      assert.deepEqual([interrupt.toolCallId, interrupt.metadata.arguments], [`parent/${to}`, { to, urgent: false }]);
      outcome = await runAgent(agent, { resume: [resolveInterrupt(interrupt, { approved: true })] });
    }
    assert.equal(getText(agent), "Done.");
    await assertEqualsStored(agent);
  },

  async background_approval() {
    const agent = createAgent("Go.");
    const { interrupts } = await runAgent(agent);
    await assertEqualsStored(agent);
    await runAgent(agent, { resume: [resolveInterrupt(interrupts[0], { approved: true })] });
    assert.equal(getText(agent), "Waiting. Done.");
    await assertEqualsStored(agent);
  },

  async external() {
    const agent = createAgent("Go.");
    const { pendingToolCallIds } = await runAgent(agent);
    assert.deepEqual(pendingToolCallIds, ["location"]);
    agent.addMessage({ id: "t1", role: "tool", toolCallId: "location", content: "Oslo" });
    await runAgent(agent);
    assert.equal(getText(agent), "Done.");
    await assertEqualsStored(agent);
  },

  async reconnect() {
    const agent = createAgent("Go.");
    const aborted = agent.runAgent().catch(() => {});
    await waitUntil(() => getText(agent) === "Kept. First. ");
    agent.abortRun();
    await aborted;
    const { promise: attached, resolve } = Promise.withResolvers();
    const finished = runAgent(agent, {}, { onTextMessageContentEvent: () => void resolve() });
    await attached;
    await openGate();
    await finished;
    assert.deepEqual([getText(agent, "reasoning"), getText(agent)], ["Hmm.", "Kept. First. Second."]);
    await assertEqualsStored(agent);
  },

  async stop() {
    const cancel = () => fetch(`${url}/api/ag-ui/c1/cancel`, { method: "POST" });
    const onCustomEvent = ({ event }) => void (event.name === "progress" && cancel());
    const agent = createAgent("Go.");
    assert.deepEqual(await runAgent(agent, {}, { onCustomEvent }), { type: "cancelled" });
    assert.equal(agent.messages.at(-1).metadata.outcome, "outcome_unknown");
  },
});
