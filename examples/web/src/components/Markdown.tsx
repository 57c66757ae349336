import { memo } from "react";
import ReactMarkdown, { type Components } from "react-markdown";
import remarkGfm from "remark-gfm";

const COMPONENTS: Components = {
  a: ({ href, children }) => (
    <a href={href || undefined} title={href} target="_blank" rel="noreferrer">
      {children}
    </a>
  ),
  // Loading an image would send its URL, which the model chose, to another host without a click.
  img: ({ alt }) => <span>[Image: {alt}]</span>,
};

/** Renders model text. react-markdown shows embedded HTML as text and removes unsafe URL schemes. */
export const Markdown = memo(function Markdown({ text }: { text: string }) {
  return (
    <div className="markdown">
      <ReactMarkdown components={COMPONENTS} remarkPlugins={[remarkGfm]}>
        {text}
      </ReactMarkdown>
    </div>
  );
});
