/** The reports of one notebook. Their state follows from the text of its cells and files, so it survives a reload. */
import type { ICodeCellModel } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { IOutputModel } from "@jupyterlab/rendermime";
import { Signal } from "@lumino/signaling";
import { MIME_TYPE, parseReport, placesOf, type Edit, type Origin, type Report } from "../report";
import { codeCells, digestOf, locate, type Entry } from "./cells";
import { call } from "./kernel";
import { Refusal } from "./refusal";

export type State = "open" | "applied" | "out of date";
export type Standing = "before" | "after" | "other" | "unknown";

const SETTLE_MS = 120;

// Reading an output's data copies it, so each is read once. An updated output is a new object.
const parsed = new WeakMap<IOutputModel, Report | null>();

export function keyOf(entry: Entry): string {
  return `${entry.cell.id} ${entry.report.id}`;
}

export class NotebookReports {
  readonly changed = new Signal<this, void>(this);
  watching = false;
  /** Applying a fix and running the cell replaces its report, which Undo still needs. */
  private readonly kept = new Map<string, { entry: Entry; cellId: string }>();
  private readonly fileDigests = new Map<string, string | null>();
  private timer?: number;
  private asking = false;

  constructor(readonly panel: NotebookPanel) {
    panel.model?.contentChanged.connect(this.touch, this);
    panel.sessionContext.kernelChanged.connect(this.onNewKernel, this);
    panel.sessionContext.statusChanged.connect(
      (_, status) => status.endsWith("restarting") && this.onNewKernel(),
      this,
    );
    NotebookActions.executed.connect((_, { notebook, cell }) => {
      if (notebook !== panel.content) return;
      for (const entry of this.keptIn(cell.model as ICodeCellModel)) {
        if (this.appliedFix(entry) === null) this.kept.delete(keyOf(entry));
      }
      this.touch();
    }, this);
    panel.disposed.connect(() => {
      clearTimeout(this.timer);
      Signal.clearData(this);
    });
  }

  /** Announces a change soon. A training loop's output can change hundreds of times a second. */
  touch(): void {
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      this.changed.emit();
    }, SETTLE_MS);
  }

  /** The reports that have findings, in the order of their cells. */
  entries(): Entry[] {
    return codeCells(this.panel).flatMap((cell) => {
      const shown = entriesIn(cell).filter(({ report }) => report.findings.length);
      const keys = shown.map(keyOf);
      return [...this.keptIn(cell).filter((entry) => !keys.includes(keyOf(entry))), ...shown];
    });
  }

  keep(entry: Entry): void {
    this.kept.set(keyOf(entry), { entry, cellId: entry.cell.id });
  }

  /** By id, since moving a cell gives it a new model. */
  keptIn(cell: ICodeCellModel): Entry[] {
    return [...this.kept.values()].filter(({ cellId }) => cellId === cell.id).map(({ entry }) => ({ ...entry, cell }));
  }

  locate(entry: Entry, origin: Origin, edit?: Edit): ICodeCellModel | Refusal {
    return locate(codeCells(this.panel), entry, origin, edit);
  }

  /** Which text `origin` has now: that of the report, the one that `edit` gives, or another. */
  standing(entry: Entry, origin: Origin, edit?: Edit): Standing {
    const cell = origin.kind === "cell" && this.locate(entry, origin, edit);
    if (cell instanceof Refusal) return "other";
    const now = cell ? digestOf(cell) : this.fileDigests.get(origin.path ?? "");
    if (now === undefined) return "unknown";
    if (now === origin.digest) return "before";
    return now === edit?.after_digest ? "after" : "other";
  }

  standings(entry: Entry, fix: number): Standing[] {
    return entry.report.fixes[fix].edits.map((edit) => this.standing(entry, edit.origin, edit));
  }

  /** The fix whose text is in place. Where one fix's edits include another's, it is the larger. */
  appliedFix(entry: Entry): number | null {
    const { fixes } = entry.report;
    const applied = [...fixes.keys()].filter((fix) => {
      const known = this.standings(entry, fix).filter((standing) => standing !== "unknown");
      return known.length > 0 && known.every((standing) => standing === "after");
    });
    return applied.toSorted((a, b) => fixes[b].edits.length - fixes[a].edits.length)[0] ?? null;
  }

  state(entry: Entry): State {
    if (this.appliedFix(entry) !== null) return "applied";
    const { origin, findings, fixes } = entry.report;
    const origins = [
      ...(origin ? [origin] : []),
      ...findings.flatMap(placesOf).map(({ site }) => site.origin),
      ...fixes.flatMap((fix) => fix.edits.map((edit) => edit.origin)),
    ];
    const distinct = new Map(origins.map((origin) => [origin.digest, origin]));
    return [...distinct.values()].some((origin) => this.standing(entry, origin) === "other") ? "out of date" : "open";
  }

  noteFiles(edits: Edit[]): void {
    for (const { origin, after_digest } of edits) this.fileDigests.set(origin.path ?? "", after_digest);
  }

  /** Asks whether every cell is watched, and what the files that fixes edit hold. An untrusted report has no say. */
  async askKernel(): Promise<void> {
    if (this.asking) return;
    this.asking = true;
    try {
      await this.panel.sessionContext.ready;
      const trusted = this.entries().filter((entry) => entry.trusted);
      const edits = trusted.flatMap(({ report }) => report.fixes.flatMap((fix) => fix.edits));
      const paths = [...new Set(edits.flatMap(({ origin }) => origin.path ?? []))];
      const { watching, digests } = await call(this.panel.sessionContext, "status", { paths });
      this.watching = watching;
      for (const [path, digest] of Object.entries(digests)) this.fileDigests.set(path, digest);
    } catch {
      // Nobody asked for this, so nobody is told. The next click gets the reason.
      this.watching = false;
    }
    this.asking = false;
    this.touch();
  }

  private onNewKernel(): void {
    this.watching = false;
    this.touch();
  }
}

function entriesIn(cell: ICodeCellModel): Entry[] {
  return Array.from({ length: cell.outputs.length }, (_, index) => cell.outputs.get(index)).flatMap((output) => {
    if (!parsed.has(output)) {
      parsed.set(output, output.type === "display_data" ? parseReport(output.data[MIME_TYPE]) : null);
    }
    const report = parsed.get(output);
    return report ? [{ report, cell, trusted: output.trusted }] : [];
  });
}
