"""JSON Schema: normalisation, the strict subset, coercion and validation. Independent of tools and runs."""
