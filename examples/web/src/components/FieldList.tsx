import { Fragment } from "react";

/** Zero-width and bidirectional control characters could make an approved value differ from what it appears to be. */
function formatValue(value: unknown): string {
  const text = typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? "");
  return text.replace(/\p{Cf}/gu, (character) => `\\u{${character.codePointAt(0)!.toString(16)}}`);
}

export function FieldList({ fields }: { fields: [name: string, value: unknown][] }) {
  return (
    <dl>
      {fields.map(([name, value], index) => (
        <Fragment key={index}>
          <dt>{name}</dt>
          <dd>{formatValue(value)}</dd>
        </Fragment>
      ))}
    </dl>
  );
}
