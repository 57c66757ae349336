"""One model request: build it, send it, and assemble the streamed reply into a record."""
