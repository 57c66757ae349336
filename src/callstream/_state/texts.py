"""The text that the state sends to the model.

Each rendered text is stored with the record that caused it, and replay reads it from there. Rewording a template
therefore changes no stored history, which would invalidate its thinking signatures.
"""

from collections.abc import Mapping

TEMPLATES: Mapping[str, str] = {
    # Results
    "not_started": "Not run: the run stopped before this call started.",
    "unanswered": "Not run: this call was left unanswered.",
    "superseded": "Not run: the user sent a new message first.",
    "denied": "Not run: the user denied this call. {reason}",
    "wrong_stop_reason": "Not run: the reply stopped with {stop_reason}.",
    "reused_id": "Not run: its id is that of an earlier call.",
    "call_limit": "Not run: the run reached its limit of tool calls.",
    "arguments_changed": "Not run: the value of {names} changed after each of two approvals.",
    "outcome_unknown": (
        "Outcome unknown: this call started, but was interrupted before it reported. It may have taken effect."
    ),
    "restart_rejected": "Outcome unknown: an interrupted attempt may have taken effect. The second attempt: {reason}",
    "restart_denied": "Outcome unknown: an interrupted attempt may have taken effect. A retry was denied. {reason}",
    "child_stopped": (
        "Stopped: the agent did not finish this task. Its pending calls ({names}) were not run. "
        "Its earlier calls may have taken effect."
    ),
    "input_edited": "The user changed the input before approving this call. New values: {changes}",
    "repeat_warning": "This exact call has now failed the same way {count} times. Repeating it will end the run.",
    # Background calls
    "running": "This call is still running. Its result will follow.",
    "wait_timed_out": "wait timed out after {seconds:g} s with no new result.",
    "wait_result_ready": "A result is ready.",
    "wait_idle": "No call is running.",
    "wait_interrupted": "The wait was interrupted.",
    # Retries
    "truncated": (
        "Your previous response was truncated at max_tokens and discarded, and none of its tool calls took effect. "
        "Do the work in smaller tool calls over several responses, and keep each response shorter."
    ),
    "invalid_output": "Your answer does not fit the required format:\n{errors}\nAnswer again, in full.",
    # The context window
    "summary_request": (
        "The context window is nearly full. Write a summary of this conversation, which will replace it: you will "
        "continue from the summary and the user's current request alone. Include the user's goals and constraints, "
        "decisions, every action already taken and its outcome (so that none is repeated), exact identifiers and "
        "values that are still needed, and what remains to be done. Do not call any tool. Reply with the summary only."
    ),
    "summary_continuation": "Continue from this summary, without repeating completed actions.",
    "summary_running_calls": "These calls are still running, and their results will follow: {calls}.",
    "summary_current_request": "The user's current request follows.",
    "text_omitted": "\n\n[... part of this text was left out to fit the context window ...]\n\n",
    "media_omitted": "[This image or document was left out to keep the request within the API's limits.]",
    "media_rejected": "[This image or document was left out because the API could not accept it.]",
    "messages_omitted": "[Earlier messages were left out to fit the context window.]",
}


class Texts:
    """The texts of the record that is being applied."""

    def __init__(self, templates: Mapping[str, str] = TEMPLATES) -> None:
        self.templates = templates
        self.rendered: dict[str, str] = {}

    def render(self, name: str, call_id: str = "", /, **values: object) -> str:
        key = f"{name} {call_id}" if call_id else name
        if key not in self.rendered:
            self.rendered[key] = self.templates.get(name, TEMPLATES[name]).format(**values)
        return self.rendered[key]
