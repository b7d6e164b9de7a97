// Makes an element equal to a fresh one by changing only what differs, so that focus, scrolling, open stacks and
// zoomed charts stay as the reader left them.

export function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (old.dataset.chart) {
    old.dataset.chart = fresh.dataset.chart;
  } else if (!old.isEqualNode(fresh)) {
    morphAttributes(old, fresh);
    morphChildren(old, fresh);
  }
}

function morphAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// A child with an id is matched by that, and any other by its place.
function morphChildren(old, fresh) {
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  const children = [...fresh.childNodes];
  children.forEach((child, place) => {
    const same = named.get(child.id);
    if (same) bringTo(old, place, same);
    const present = old.childNodes[place];
    if (same || (present && !present.id && !child.id)) morph(present, child);
    else old.insertBefore(child, present);
  });
  for (const surplus of [...old.childNodes].slice(children.length)) surplus.remove();
}

// An element that is moved loses the focus, so those in its way are moved behind it instead.
function bringTo(parent, place, child) {
  const children = [...parent.childNodes];
  child.after(...children.slice(place, children.indexOf(child)));
}
