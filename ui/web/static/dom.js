// Every element is made here. A child that is not a node becomes a text node, so no text is ever parsed as markup.

const isShown = (child) => child !== null && child !== undefined && child !== false && child !== "";

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

// h("p.note", {title: "x"}, "text"). The attributes may be left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function build(element, classes, rest) {
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach(([key, one]) => element.style.setProperty(key, one));
    else if (isShown(value) || value === "") element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

// Draws only when the data has changed, so that polling disturbs neither a selection nor the focus.
export function whenChanged(draw) {
  let last;
  return (...data) => {
    const now = JSON.stringify(data);
    if (now !== last) draw(...data);
    last = now;
  };
}
