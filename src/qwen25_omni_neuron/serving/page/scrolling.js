/** Keeps the end in view as the log grows, unless the reader has scrolled up. */
export function follow(scroller, log) {
  let following = true;
  let top = 0;
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    following = atEnd || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const sizes = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
  sizes.observe(log);
  sizes.observe(scroller); // it shrinks as the message box grows
}
