// The text around the graph. The user's names only ever become text nodes.

export const byId = (id) => document.getElementById(id);

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

export function button(onclick, ...children) {
  return Object.assign(make("button", ...children), { type: "button", onclick });
}

export function fillSidebar(data, show) {
  const withCode = (text) => text.split("`").map((part, i) => (i % 2 ? make("code", part) : part));
  if (data.isInvented) byId("notes").append(make("strong", "Invented values. "));
  byId("notes").append(...data.notes.flatMap((note) => [...withCode(note), " "]));
  byId("key").append(data.key);
  for (const [id, factor, shrinks] of data.amplifiers) {
    const box = data.boxes[id];
    const place = `${box.span[0].split("/").at(-1)}:${box.span[1]}`;
    const parts = [make("b", factor), make("span", place), make("code", lineOf(data, box))];
    const item = byId("amplifiers").appendChild(make("li"));
    item.append(button(() => show(id), ...parts));
    item.classList.toggle("shrinks", shrinks);
  }
  if (data.path.isFault) byId("inputs").append(new Option("The NaN or infinity", ""));
  for (const [id, text] of data.inputs) byId("inputs").append(new Option(text, id));
}

export function showDetails(data, id) {
  const box = data.boxes[id];
  if (!box) return byId("details").replaceChildren();
  const links = data.boxes[box.parent]?.links.filter((link) => link.target === id) ?? [];
  const partials = links
    .filter((link) => link.looks[0][0])
    .map((link) => `${link.looks[0][0]} to ${data.boxes[link.source].title}`);
  byId("details").replaceChildren(
    make("h2", "Selected"),
    make("p", make("b", box.title), ` ${box.type ?? ""} at ${box.span[0]}:${box.span[1]}`),
    make("p", make("code", lineOf(data, box))),
    ...[...(box.about?.split("\n") ?? []), ...partials].map((text) => make("p", text)),
  );
}

function lineOf(data, { span }) {
  return data.lines[`${span[0]}:${span[1]}`] ?? "";
}
