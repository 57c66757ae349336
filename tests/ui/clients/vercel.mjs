// Drives the AI SDK's chat class, on which `useChat` is built: `node vercel.mjs URL SCENARIO`.
import assert from "node:assert/strict";
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
  validateUIMessages,
} from "ai";
import { openGate, runScenario, url, waitUntil } from "./support.mjs";

const api = `${url}/api/vercel`;

class Chat extends AbstractChat {
  constructor({ messages = [], ...options } = {}) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: (value) => structuredClone(value),
    };
    const sendAutomaticallyWhen = (chat) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(chat) || lastAssistantMessageIsCompleteWithToolCalls(chat);
    super({ id: "c1", state, transport: new DefaultChatTransport({ api }), sendAutomaticallyWhen, ...options });
  }

  getParts() {
    return this.lastMessage?.role === "assistant" ? this.lastMessage.parts : [];
  }

  getText() {
    return this.getParts().filter((part) => part.type === "text").map((part) => part.text).join("");
  }

  findParts(state) {
    return this.getParts().filter((part) => part.state === state);
  }

  async waitForStatus(status) {
    await waitUntil(() => this.error || (this.status === "ready" && this.lastMessage.metadata?.status === status));
    assert.ifError(this.error);
  }
}

async function loadMessages() {
  return validateUIMessages({ messages: await (await fetch(`${api}/c1/messages`)).json() });
}

async function assertEqualsStored(chat) {
  const selectFields = ({ type, text, toolCallId, state, input, output, errorText, toolMetadata }) =>
    ({ type, text, toolCallId, state, input, output, errorText, toolMetadata });
  const normalize = ({ id, role, metadata, parts }) => ({ id, role, metadata, parts: parts.map(selectFields) });
  assert.ifError(chat.error);
  assert.deepEqual(chat.messages.map(normalize), (await loadMessages()).map(normalize));
}

await runScenario({
  async streaming() {
    const chat = new Chat();
    const sent = chat.sendMessage({ text: "Go." });
    await waitUntil(() => chat.findParts("input-streaming")[0]?.input?.text?.startsWith("note"));
    await openGate();
    await sent;
    assert.deepEqual(chat.getParts().map((part) => part.type), [
      "step-start", "reasoning", "text", "tool-save_note", "step-start", "text",
    ]);
    assert.equal(chat.getText(), "Saving. Done.");
    await assertEqualsStored(chat);
    await chat.sendMessage({ text: "Thanks." });
    assert.equal(chat.getText(), "Welcome.");
    await assertEqualsStored(chat);
    await chat.regenerate();
    assert.match(chat.error.message, /^Editing or regenerating a message is not supported/);
  },

  async retraction() {
    const chat = new Chat();
    const sent = chat.sendMessage({ text: "Go." });
    await waitUntil(() => chat.getText().includes("Wrong.") && chat.findParts("input-streaming").length);
    await openGate();
    await sent;
    assert.equal(chat.getText(), "Kept. Right.");
    assert.doesNotMatch(JSON.stringify(chat.messages), /Wrong/);
    await assertEqualsStored(chat);
  },

  async approval() {
    const chat = new Chat();
    await chat.sendMessage({ text: "Go." });
    await assertEqualsStored(chat);
    const staleTab = new Chat({ messages: await loadMessages() });
    const [first, second] = chat.findParts("approval-requested");
    assert.deepEqual(first.input, { to: "bob", urgent: false });
    for (const tab of [chat, staleTab]) {
      await tab.addToolApprovalResponse({ id: first.approval.id, approved: true });
      await tab.addToolApprovalResponse({ id: second.approval.id, approved: false, reason: "No." });
      await tab.waitForStatus("finished");
      assert.equal(tab.findParts("output-denied")[0].toolCallId, second.toolCallId);
      await assertEqualsStored(tab);
    }
  },

  async child_approval() {
    const chat = new Chat();
    await chat.sendMessage({ text: "Go." });
    for (const to of ["bob", "eve"]) {
      await waitUntil(() => chat.status === "ready" && chat.findParts("approval-requested")[0]?.input.to === to);
      await assertEqualsStored(chat);
      const [part] = chat.findParts("approval-requested");
      assert.deepEqual([part.toolCallId, part.input], [`parent/${to}`, { to, urgent: false }]);
      await chat.addToolApprovalResponse({ id: part.approval.id, approved: true });
    }
    await chat.waitForStatus("finished");
    await assertEqualsStored(chat);
  },

  async background_approval() {
    const firstTab = new Chat();
    await firstTab.sendMessage({ text: "Go." });
    await assertEqualsStored(firstTab);
    const chat = new Chat({ messages: await loadMessages() });
    await chat.addToolApprovalResponse({ id: chat.findParts("approval-requested")[0].approval.id, approved: true });
    await chat.waitForStatus("finished");
    assert.equal(chat.getText(), "Waiting. Done.");
    await assertEqualsStored(chat);
  },

  async external() {
    const names = [];
    const chat = new Chat({
      onToolCall({ toolCall }) {
        names.push(toolCall.toolName);
        chat.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, output: "Oslo" });
      },
    });
    await chat.sendMessage({ text: "Go." });
    await chat.waitForStatus("finished");
    await chat.resumeStream();
    assert.deepEqual(names, ["get_location"]);
    await assertEqualsStored(chat);
  },

  async reconnect() {
    const closedTab = new Chat();
    const sent = closedTab.sendMessage({ text: "Go." });
    await waitUntil(() => closedTab.getText() === "Kept. First. ");
    await Promise.all([closedTab.stop(), sent]);
    const chat = new Chat({ messages: await loadMessages() });
    assert.equal(chat.getText(), "Kept. First. ");
    const resumed = chat.resumeStream();
    await waitUntil(() => chat.status === "streaming");
    await openGate();
    await resumed;
    await closedTab.resumeStream();
    for (const tab of [chat, closedTab]) {
      assert.equal(tab.getText(), "Kept. First. Second.");
      await assertEqualsStored(tab);
    }
  },

  async stop() {
    const chat = new Chat();
    const sent = chat.sendMessage({ text: "Go." });
    await waitUntil(() => chat.getParts().some((part) => part.preliminary && part.output.message === "Halfway"));
    await fetch(`${api}/c1/cancel`, { method: "POST" });
    await sent;
    await chat.waitForStatus("stopped");
    assert.equal(chat.findParts("output-error")[0].toolMetadata.outcome, "outcome_unknown");
    await assertEqualsStored(chat);
  },
});
