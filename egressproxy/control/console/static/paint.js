// A live update replaces the whole view. It must not take away the operator's focus, scroll position or choices.

const identity = (element, name) => `${element.closest("[data-scope]")?.dataset.scope} ${element.dataset[name]}`;
const stateOf = (element) => ({ INPUT: "checked", DETAILS: "open", SELECT: "value" })[element.tagName];

function carry(root, name, property) {
  const all = () => [...root.querySelectorAll(`[data-${name}]`)];
  const saved = new Map(all().map((element) => [identity(element, name), element[property(element)]]));
  return () => {
    for (const element of all()) {
      const value = saved.get(identity(element, name));
      if (value) element[property(element)] = value;
    }
  };
}

export function paint(root, ...content) {
  const focused = root.contains(document.activeElement) && identity(document.activeElement, "key");
  const restore = [carry(root, "keep", stateOf), carry(root, "scroll", () => "scrollTop")];
  root.replaceChildren(...content);
  restore.forEach((apply) => apply());
  if (!focused) return;
  const same = [...root.querySelectorAll("[data-key]")].find((element) => identity(element, "key") === focused);
  (same ?? root.querySelector(".row[aria-current]") ?? root).focus({ preventScroll: true });
}
