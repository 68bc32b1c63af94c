/** Finding the cell that a report speaks of, and replacing its text. */
import type { ICellModel, ICodeCellModel } from "@jupyterlab/cells";
import { ySyncAnnotation, ySyncFacet, type CodeMirrorEditor } from "@jupyterlab/codemirror";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Edit, Origin, Report } from "../report";
import { Refusal } from "./refusal";
import { digest, reversed } from "./text";

/** A report, in the cell that it is an output of. */
export interface Entry {
  report: Report;
  cell: ICodeCellModel;
  trusted: boolean;
}

const digests = new WeakMap<ICellModel, { text: string; digest: string }>();

export function digestOf(cell: ICellModel): string {
  const text = cell.sharedModel.getSource();
  if (digests.get(cell)?.text !== text) digests.set(cell, { text, digest: digest(text) });
  return digests.get(cell)!.digest;
}

export function codeCells(panel: NotebookPanel): ICodeCellModel[] {
  return [...(panel.model?.cells ?? [])].filter((cell): cell is ICodeCellModel => cell.type === "code");
}

/** The cell that is certainly `origin`, whatever its text is now. Cells that ran before we were loaded have no id. */
export function identified(cells: ICodeCellModel[], entry: Entry, origin: Origin): ICodeCellModel | undefined {
  const checked = entry.report.origin;
  if (checked?.digest === origin.digest && checked.label === origin.label && cells.includes(entry.cell)) {
    return entry.cell;
  }
  return cells.find((cell) => cell.id === origin.cell_id);
}

export function ranAs(cells: ICodeCellModel[], origin: Origin): ICodeCellModel[] {
  return cells.filter((cell) => `In[${cell.executionCount}]` === origin.label);
}

/** The cell `origin`, if it has the text of the report, or the one that `edit` gives it. Otherwise, why not. */
export function locate(cells: ICodeCellModel[], entry: Entry, origin: Origin, edit?: Edit): ICodeCellModel | Refusal {
  const fits = (cell: ICellModel) => [origin.digest, edit?.after_digest].includes(digestOf(cell));
  const wasEdited = new Refusal(`${origin.label} was edited after the report.`);
  const certain = identified(cells, entry, origin);
  if (certain) return fits(certain) ? certain : wasEdited;

  const sameCount = ranAs(cells, origin);
  const ran = sameCount.filter(fits);
  if (ran.length === 1) return ran[0];
  const matches = cells.filter(fits);
  if (!matches.length) {
    return sameCount.length ? wasEdited : new Refusal(`${origin.label} was deleted or edited after the report.`);
  }
  if (matches.length > 1) {
    return new Refusal(`${matches.length} cells have the text of ${origin.label}, and it is unclear which one ran.`);
  }
  // The user kept a copy and edited the original. Counts start again with each kernel, so the text must agree too.
  return edit && sameCount.some((cell) => resembles(cell, edit) || resembles(cell, reversed(edit)))
    ? wasEdited
    : matches[0];
}

function resembles(cell: ICellModel, edit: Edit): boolean {
  const lines = new Set(cell.sharedModel.getSource().split(/\r?\n/));
  const known = edit.hunks.flatMap((hunk) => [hunk.context_before, hunk.old, hunk.context_after].flat());
  const telling = known.filter((line) => line.trim());
  return telling.filter((line) => lines.has(line)).length * 2 > telling.length;
}

export function replaceText(panel: NotebookPanel, cell: ICellModel, text: string): void {
  const old = cell.sharedModel.getSource();
  if (text === old) return;
  const editor = panel.content.widgets.find((widget) => widget.model === cell)?.editor as CodeMirrorEditor | null;
  // The editor counts CRLF as one character and the model as two. Unless it is padded, it rejects the change.
  if (editor && editor.doc.length < old.length) {
    editor.editor.dispatch({
      changes: { from: 0, insert: " ".repeat(old.length - editor.doc.length) },
      annotations: ySyncAnnotation.of(editor.state.facet(ySyncFacet)),
    });
  }
  cell.sharedModel.setSource(text);
}
