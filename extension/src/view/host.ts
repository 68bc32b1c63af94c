import type { Site } from "../report";

export interface Action {
  label: string;
  tooltip: string;
  primary?: boolean;
  disabled?: boolean;
  run(): void;
}

export interface Message {
  tone: "info" | "done" | "refused";
  text: string;
}

export interface Controls {
  actions: Action[];
  message?: Message;
}

export type Jump = (site: Site) => void;

/** What a front end lends to the report view. */
export interface Host {
  /** Absent where the editor is out of reach. */
  jump?: Jump;
  /** Asked again at each `ReportView.refresh`. */
  controls(fix: number): Controls;
  /** The whole new text of an edited cell, where it is known. */
  newText(fix: number, edit: number): string | null;
}
