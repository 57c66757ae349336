import { type ReactNode, useEffect, useRef } from "react";

const BOTTOM_THRESHOLD_PIXELS = 48;

type Props = { isBusy: boolean; promptCount: number; children: ReactNode };

/** A scroll container that follows growing content until the user scrolls up, and again after each new prompt. */
export function MessageLog({ isBusy, promptCount, children }: Props) {
  const containerRef = useRef<HTMLDivElement>(null);

  useEffect(() => {
    const container = containerRef.current!;
    let isFollowing = true;
    let previousScrollTop = 0;

    function handleScroll() {
      const { scrollHeight, scrollTop, clientHeight } = container;
      const isAtBottom = scrollHeight - scrollTop - clientHeight < BOTTOM_THRESHOLD_PIXELS;
      isFollowing = isAtBottom || (isFollowing && scrollTop >= previousScrollTop);
      previousScrollTop = scrollTop;
    }

    const observer = new ResizeObserver(() => {
      if (isFollowing) container.scrollTop = container.scrollHeight;
    });
    observer.observe(container);
    observer.observe(container.firstElementChild!);
    container.addEventListener("scroll", handleScroll);
    return () => {
      observer.disconnect();
      container.removeEventListener("scroll", handleScroll);
    };
  }, [promptCount]);

  return (
    <div ref={containerRef} className="message-log" role="log" aria-label="Messages" aria-busy={isBusy} tabIndex={0}>
      <div className="messages">{children}</div>
    </div>
  );
}
