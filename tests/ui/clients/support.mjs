import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";

export const [url, scenarioName] = process.argv.slice(2);

/** Lets the scripted reply continue. */
export async function openGate() {
  await fetch(`${url}/gate`, { method: "POST" });
}

export async function waitUntil(predicate) {
  const deadline = Date.now() + 20_000;
  while (!predicate()) {
    assert.ok(Date.now() < deadline, `Timed out waiting for ${predicate}`);
    await setTimeout(5);
  }
}

/** The clients report a tolerated violation of their protocol as a warning, so a warning fails the scenario. */
export async function runScenario(scenarios) {
  const warnings = [];
  console.warn = (...values) => warnings.push(values.join(" "));
  await scenarios[scenarioName]();
  assert.deepEqual(warnings, []);
  process.exit(0);
}
