/** One-click Apply and Undo. The kernel edits files and live objects; the cells' text is edited here, last. */
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { Edit } from "../report";
import { digestOf, replaceText, type Entry } from "./cells";
import { withEditorsInStep } from "./files";
import { call, Unreachable, type Change } from "./kernel";
import { Refusal } from "./refusal";
import type { NotebookReports } from "./reports";
import { edited, reversed } from "./text";

export type Direction = "apply" | "revert";

/** `imported`: files that changed on disk only, although the kernel has already imported them. */
export interface Result extends Change {
  imported: string[];
}

export async function change(
  notebook: NotebookReports,
  documents: IDocumentManager,
  entry: Entry,
  fix: number,
  direction: Direction,
): Promise<Result> {
  const { edits } = entry.report.fixes[fix];
  const directed = (edit: Edit) => (direction === "apply" ? edit : reversed(edit));
  const files = edits.filter(({ origin }) => origin.kind === "file").map(directed);
  const cells = edits.filter(({ origin }) => origin.kind === "cell");
  const plan = () => cells.map((edit) => planned(notebook, entry, edit, directed(edit)));
  const inKernel = (direction: Direction, files: Edit[]) =>
    withEditorsInStep(
      documents,
      files.map((edit) => edit.origin),
      () => changeInKernel(notebook, entry, fix, direction, files),
    );

  plan();
  const result = await inKernel(direction, files);
  try {
    // Planned again, since the user may have typed while the kernel was busy.
    for (const [cell, text] of plan()) replaceText(notebook.panel, cell, text);
  } catch (refusal) {
    await inKernel(direction === "apply" ? "revert" : "apply", files.map(reversed));
    throw refusal;
  }
  notebook.noteFiles(files);
  return result;
}

/** The cell to edit and its new text. `directed` is `edit`, or its reverse. */
export function planned(
  notebook: NotebookReports,
  entry: Entry,
  edit: Edit,
  directed = edit,
): [ICodeCellModel, string] {
  const { label } = edit.origin;
  const cell = notebook.locate(entry, edit.origin, edit);
  if (cell instanceof Refusal) throw cell;
  const text = cell.sharedModel.getSource();
  if (digestOf(cell) === directed.after_digest) return [cell, text];
  if (cell.getMetadata("editable") === false) throw new Refusal(`${label} is locked against editing.`);
  const result = edited(text, directed);
  if (result === null) throw new Refusal(`This fix does not fit the text of ${label}.`);
  return [cell, result];
}

async function changeInKernel(
  notebook: NotebookReports,
  entry: Entry,
  fix: number,
  direction: Direction,
  files: Edit[],
): Promise<Result> {
  const session = notebook.panel.sessionContext;
  const result = await call(session, direction, { report_id: entry.report.id, fix }).catch((error: unknown): Change => {
    if (error instanceof Unreachable && !files.length) return { known: false, run: [], fresh: true };
    throw error;
  });
  if (result.known || !files.length) return { ...result, imported: [] };
  if (!entry.trusted) throw new Refusal("This notebook is not trusted, so its saved report may not edit a file.");
  return { ...result, ...(await call(session, "edit_files", { edits: files })) };
}
