"""The SDK's client classes, and which of them address the Claude API."""

import anthropic

Client = (
    anthropic.AsyncAnthropic
    | anthropic.AsyncAnthropicBedrock
    | anthropic.AsyncAnthropicBedrockMantle
    | anthropic.AsyncAnthropicVertex
)

_CLOUD_SUBCLASSES = (anthropic.AsyncAnthropicFoundry, anthropic.AsyncAnthropicAWS, anthropic.AsyncAnthropicGoogleCloud)


def is_claude_api(client: Client | None) -> bool:
    """Return True for the default client, `AsyncAnthropic`, and any subclass that is not a cloud platform's."""
    return client is None or (
        isinstance(client, anthropic.AsyncAnthropic) and not isinstance(client, _CLOUD_SUBCLASSES)
    )
