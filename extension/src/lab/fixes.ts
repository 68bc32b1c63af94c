/** The buttons of each fix in one notebook, and what they last said. The output and the sidebar share them. */
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { Origin } from "../report";
import type { Action, Controls, Message } from "../view/host";
import { change, planned, type Direction, type Result } from "./applying";
import { codeCells, type Entry } from "./cells";
import { reasonOf, Refusal } from "./refusal";
import { keyOf, type NotebookReports } from "./reports";
import { runChecked } from "./running";

/** `textState` is what the text was when `message` was true. `patched`: the kernel holds this fix. */
interface Outcome {
  fix: number;
  message?: Message;
  textState?: string;
  next?: Action;
  busy?: boolean;
  patched?: boolean;
}

export class Fixes {
  private readonly outcomes = new Map<string, Outcome>();

  constructor(
    private readonly notebook: NotebookReports,
    private readonly documents: IDocumentManager,
  ) {}

  controls(entry: Entry, fix: number): Controls {
    const last = this.outcomes.get(keyOf(entry));
    if (last?.busy) return { actions: [], message: last.fix === fix ? last.message : undefined };
    const own = last?.fix === fix ? last : undefined;
    const current = own?.textState === this.textState(entry, fix) ? own : undefined;
    const applied = this.notebook.appliedFix(entry);
    const undo = {
      label: "Undo",
      tooltip: "Put back the text and the live code",
      run: () => void this.undo(entry, fix),
    };
    if (applied === fix) {
      const message = current?.message ?? { tone: "done", text: "Applied." };
      return { actions: [...(current?.next ? [current.next] : []), undo], message };
    }
    const disabled = applied !== null;
    const tooltip = (text: string) => (disabled ? "Undo the applied fix first" : text);
    const actions: Action[] = [
      {
        label: "Apply",
        tooltip: tooltip("Edit the code, and the live objects with it"),
        primary: true,
        disabled,
        run: () => void this.apply(entry, fix, false),
      },
      {
        label: "Apply and run",
        tooltip: tooltip("Apply, and then run what is needed"),
        disabled,
        run: () => void this.apply(entry, fix, true),
      },
    ];
    // Ctrl+Z in the editor takes back the text, but not the live code.
    return {
      actions: own?.patched ? [...actions, undo] : actions,
      message: current?.message ?? (disabled ? undefined : this.outOfDate(entry, fix)),
    };
  }

  newText(entry: Entry, fix: number, number: number): string | null {
    const edit = entry.report.fixes[fix].edits[number];
    try {
      return edit.origin.kind === "cell" ? planned(this.notebook, entry, edit)[1] : null;
    } catch {
      return null;
    }
  }

  async apply(entry: Entry, fix: number, andRun: boolean): Promise<void> {
    const result = await this.attempt(entry, fix, "apply");
    if (!result) return;
    const { text, cells, label, isRoutine } = this.nextStep(entry, fix, result);
    const run = async () => {
      this.say(entry, fix, "done", "Applied.");
      await runChecked(this.notebook.panel, cells).catch((error: unknown) =>
        this.say(entry, fix, "refused", `Applied, but not run. ${reasonOf(error)}`),
      );
    };
    if (andRun && isRoutine && cells.length) return run();
    const next = { label, tooltip: text, primary: true, run: () => void run() };
    this.say(entry, fix, "done", text, cells.length ? next : undefined);
  }

  async undo(entry: Entry, fix: number): Promise<void> {
    const result = await this.attempt(entry, fix, "revert");
    if (!result) return;
    const stale = result.run.length ? ` Run ${names(result.run)} again, since its last run had the fix.` : "";
    const textOnly = result.known || result.fresh ? "" : " Only the text changed, so run the edited cells again.";
    this.say(entry, fix, "info", `Undone.${stale}${textOnly}${restartAdvice(result)}`);
  }

  private outOfDate(entry: Entry, fix: number): Message | undefined {
    const stale = entry.report.fixes[fix].edits[this.notebook.standings(entry, fix).indexOf("other")];
    return stale && { tone: "info", text: `Out of date: ${stale.origin.label} has changed since this report.` };
  }

  private async attempt(entry: Entry, fix: number, direction: Direction): Promise<Result | null> {
    const key = keyOf(entry);
    const last = this.outcomes.get(key);
    if (last?.busy) return null;
    this.outcomes.set(key, { fix, busy: true, message: { tone: "info", text: "Waiting for the kernel…" } });
    this.notebook.changed.emit();
    try {
      const result = await change(this.notebook, this.documents, entry, fix, direction);
      this.outcomes.set(key, { fix, patched: result.known && direction === "apply" });
      this.notebook.keep(entry);
      return result;
    } catch (error) {
      this.outcomes.set(key, { fix, patched: last?.fix === fix && last.patched });
      const advice = direction === "apply" ? " Run the cell again for a fresh fix, or use Copy." : "";
      const nothing = error instanceof Refusal ? `Nothing was changed. ${error.message}${advice}` : reasonOf(error);
      this.say(entry, fix, "refused", nothing);
      void this.notebook.askKernel();
      return null;
    }
  }

  /** What is left to run. It `isRoutine` unless it could build a model anew, which needs a click of its own. */
  private nextStep(entry: Entry, fix: number, result: Result) {
    const { edits } = entry.report.fixes[fix];
    const all = codeCells(this.notebook.panel);
    const find = (origin: Origin) => {
      if (origin.digest === entry.report.origin?.digest && all.includes(entry.cell)) return entry.cell;
      const edit = edits.find((edit) => edit.origin.digest === origin.digest);
      return this.notebook.locate(entry, origin, edit);
    };
    if (result.known) {
      const found = result.run.map(find);
      const cells = found.filter((cell): cell is ICodeCellModel => !(cell instanceof Refusal));
      const text = `Applied. Now run ${names(result.run)} again.`;
      return { text, cells: cells.length === found.length ? cells : [], label: "Run", isRoutine: true };
    }
    const text = "Applied to the text only: the kernel that made this report is gone.";
    if (result.imported.length) return { text: text + restartAdvice(result), cells: [], label: "", isRoutine: false };
    if (!result.fresh && edits.every((edit) => find(edit.origin) === entry.cell)) {
      return { text: `${text} Now run the cell again.`, cells: [entry.cell], label: "Run", isRoutine: true };
    }
    const cells = all.slice(0, all.indexOf(entry.cell) + 1);
    return { text: `${text} Run the notebook up to here.`, cells, label: "Run all cells up to here", isRoutine: false };
  }

  private say(entry: Entry, fix: number, tone: Message["tone"], text: string, next?: Action): void {
    const { patched } = this.outcomes.get(keyOf(entry)) ?? {};
    const textState = this.textState(entry, fix);
    this.outcomes.set(keyOf(entry), { fix, patched, message: { tone, text }, next, textState });
    this.notebook.changed.emit();
  }

  /** Changes when a cell that the fix edits does, or when the checked cell runs. A message is then dropped. */
  private textState(entry: Entry, fix: number): string {
    const cells = entry.report.fixes[fix].edits.filter(({ origin }) => origin.kind === "cell");
    return [entry.cell.executionCount, ...cells.map((edit) => this.notebook.standing(entry, edit.origin, edit))].join();
  }
}

function names(origins: Origin[]): string {
  return origins.map((origin) => origin.label).join(", then ");
}

function restartAdvice({ imported }: Result): string {
  return imported.length ? ` Restart the kernel, which has already imported ${imported.join(" and ")}.` : "";
}
