/** Ignores the second click of a double click if it lands on another button, which has just come under the pointer. */
export function ignoreStrayClicks() {
  let first;
  const onClick = (event) => {
    const button = event.target.closest("button");
    if (event.detail === 1) first = button;
    if (event.detail < 2 || !button || button === first) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", onClick, { capture: true });
}
