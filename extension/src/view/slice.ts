/** The tensor as rows and columns, with further axes as facets. It can be hovered, and stepped write by write. */
import type { Slice } from "../report";
import { counted, fill, h, onKeys, symbolButton } from "./dom";
import { siteLink } from "./excerpt";
import type { Jump } from "./host";

type State = "untouched" | "saved" | "written" | "both";

const MEANINGS: Record<State, string> = {
  untouched: "neither saved nor written",
  saved: "saved",
  written: "written",
  both: "saved and written",
};

export function sliceFigure(slice: Slice, jump?: Jump): HTMLElement {
  const cells = Array.from(slice.saved, (_, position) => h("span", { class: "ipc-cell", "data-position": position }));
  const legend = h("ul", "ipc-legend");
  const readout = h("p", { class: "ipc-readout", "aria-live": "polite" });
  const board = h("div", { class: "ipc-board", tabindex: 0, role: "application" }, ...facets(slice, cells));
  board.setAttribute("aria-label", `Elements of ${slice.name}. Arrow keys read them one by one.`);
  let cursor = -1;

  const point = (position: number) => {
    cells[cursor]?.classList.remove("ipc-cursor");
    cursor = Math.max(0, Math.min(position, cells.length - 1));
    cells[cursor].classList.add("ipc-cursor");
    fill(readout, ...describe(slice, cursor, cells[cursor].dataset.state as State));
  };
  const paint = (step: number) => {
    const written = slice.writes[step]?.cells ?? slice.written;
    cells.forEach((cell, at) => (cell.dataset.state = stateOf(slice.saved[at] === "1", written[at] === "1")));
    fill(legend, ...legendItems(slice, step));
    if (cursor >= 0) point(cursor);
  };
  const move = (by: number) => () => {
    point(cursor < 0 ? 0 : cursor + by);
    cells[cursor].scrollIntoView({ block: "nearest", inline: "nearest" });
  };

  const columns = slice.axes.at(-1)?.length ?? 1;
  onKeys(board, { ArrowLeft: move(-1), ArrowRight: move(1), ArrowUp: move(-columns), ArrowDown: move(columns) });
  board.addEventListener("pointerover", ({ target }) => {
    const position = (target as HTMLElement).dataset.position;
    if (position) point(Number(position));
  });
  fill(readout, h("span", "ipc-muted", `Point at an element for its index${slice.after.length ? " and value" : ""}.`));
  paint(-1);

  const isPart = slice.axes.some((axis, number) => axis.length < slice.shape[number]);
  const shape = slice.shape.length
    ? ` shape ${slice.shape.join("\u00a0×\u00a0")}${isPart ? ", shown in part" : ""}`
    : " scalar";
  const title = h("span", {}, h("b", {}, "The tensor "), h("code", {}, slice.name), h("span", "ipc-muted", shape));
  const steps = slice.writes.length > 1 && stepper(slice, paint, jump);
  return h("figure", "ipc-figure ipc-slice", h("figcaption", {}, title), board, readout, legend, steps);
}

function stateOf(saved: boolean, written: boolean): State {
  if (saved) return written ? "both" : "saved";
  return written ? "written" : "untouched";
}

/** The tensor's index at a row-major position in `axes`. */
function indexAt(axes: number[][], position: number): number[] {
  const index: number[] = [];
  for (const axis of axes.toReversed()) {
    index.unshift(axis[position % axis.length]);
    position = Math.floor(position / axis.length);
  }
  return index;
}

function describe(slice: Slice, position: number, state: State): (Node | string)[] {
  const index = indexAt(slice.axes, position);
  const [before, after] = [slice.before[position], slice.after[position]];
  const values = [before && `before ${before}`, after && `after ${after}`].filter(Boolean).join(", ");
  const name = index.length ? `${slice.name}[${index.join(", ")}]` : slice.name;
  return [h("code", {}, name), ` ${MEANINGS[state]}${values && `: ${values}`}`];
}

function facets(slice: Slice, cells: HTMLElement[]): HTMLElement[] {
  const [outer, rows, columns] = [slice.axes.slice(0, -2), slice.axes.at(-2), slice.axes.at(-1)];
  const size = (rows?.length ?? 1) * (columns?.length ?? 1);
  return Array.from({ length: cells.length / size }, (_, facet) =>
    h(
      "div",
      { class: "ipc-facet", "aria-hidden": "true" },
      outer.length > 0 && h("div", "ipc-facet-name", `${slice.name}[${indexAt(outer, facet).join(", ")}]`),
      grid(rows, columns, cells.slice(facet * size, (facet + 1) * size)),
    ),
  );
}

/** An axis's entries, with "gap" wherever indices are left out. A missing axis has one unlabelled entry. */
function ticks(axis?: number[]): (number | "gap" | null)[] {
  return axis?.flatMap((index, at) => (at && index !== axis[at - 1] + 1 ? ["gap" as const, index] : [index])) ?? [null];
}

function grid(rows: number[] | undefined, columns: number[] | undefined, cells: HTMLElement[]): HTMLElement {
  const [down, across] = [ticks(rows), ticks(columns)];
  const label = (tick: number | "gap" | null, className: string, gap: string) =>
    h("span", className, tick === "gap" ? gap : String(tick ?? ""));
  const columnClass = columns?.some((index) => index > 99) ? "ipc-tick ipc-upright" : "ipc-tick";
  const element = h("div", "ipc-grid", h("span"), ...across.map((tick) => label(tick, columnClass, "⋯")));
  let next = 0;
  for (const row of down) {
    element.append(label(row, "ipc-tick ipc-row-tick", "⋮"));
    element.append(...across.map((column) => (row === "gap" || column === "gap" ? h("span") : cells[next++])));
  }
  element.style.setProperty("--ipc-columns", String(across.length));
  return element;
}

function legendItems(slice: Slice, step: number): HTMLElement[] {
  const item = (state: State, name: string, text: Node | string) =>
    h("li", {}, h("span", { class: "ipc-cell", "data-state": state }), h("span", {}, `${name} `, text));
  const code = (text: string) => h("code", {}, text);
  const overlap = slice.overlap_text ? code(slice.overlap_text) : "none";
  return [
    item("saved", "saved for backward:", code(slice.saved_text)),
    item("written", "written:", code(slice.writes[step]?.text ?? slice.written_text)),
    item("both", step < 0 ? "overlap:" : "overlap of all writes:", overlap),
  ];
}

/** Step -1 shows all the writes together. */
function stepper(slice: Slice, paint: (step: number) => void, jump?: Jump): HTMLElement {
  const label = h("span", { "aria-live": "polite" });
  const stops = slice.writes.length + 1;
  let step = -1;
  const go = (by: number) => {
    step = ((step + 1 + by + stops) % stops) - 1;
    const site = slice.writes[step]?.site;
    const total = slice.write_count.toLocaleString("en");
    const text = step < 0 ? `All ${counted(slice.write_count, "write")}` : `Write ${step + 1} of ${total} `;
    fill(label, text, site && siteLink(site, jump));
    paint(step);
  };
  go(0);
  const buttons = [symbolButton("‹", "Previous write", () => go(-1)), symbolButton("›", "Next write", () => go(1))];
  return h("div", "ipc-stepper", h("span", "ipc-tools", ...buttons), label);
}
