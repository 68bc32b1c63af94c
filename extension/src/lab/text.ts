/** Identifying a text, and editing it by hunks. */
import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, utf8ToBytes } from "@noble/hashes/utils.js";
import type { Edit } from "../report";

function withoutFinalLineEnds(text: string): string {
  let end = text.length;
  while (text[end - 1] === "\n") end -= text[end - 2] === "\r" ? 2 : 1;
  return text.slice(0, end);
}

/** Equals `digest` in report.py. The browser's own SHA-256 is asynchronous, and absent over plain HTTP. */
export function digest(text: string): string {
  return bytesToHex(sha256(utf8ToBytes(withoutFinalLineEnds(text).replaceAll("\r\n", "\n")))).slice(0, 16);
}

/** The edited text, with the line ends that `text` has. Null unless it is exactly the text that was verified. */
export function edited(text: string, edit: Edit): string | null {
  const lineEnd = text.includes("\r\n") ? "\r\n" : "\n";
  const body = withoutFinalLineEnds(text);
  let lines: string[] = (body + lineEnd).split(/(?<=\n)/);
  for (const hunk of edit.hunks.toReversed()) {
    const [start, end] = [hunk.line - 1, hunk.line - 1 + hunk.old.length];
    // What the diff showed as removed must be what is removed.
    if (hunk.old.some((line, offset) => line !== withoutFinalLineEnds(lines[start + offset] ?? ""))) return null;
    lines = [...lines.slice(0, start), ...hunk.new.map((line) => line + lineEnd), ...lines.slice(end)];
  }
  const result = withoutFinalLineEnds(lines.join("")) + text.slice(body.length);
  return digest(result) === edit.after_digest ? result : null;
}

/** The edit that undoes `edit`. */
export function reversed(edit: Edit): Edit {
  let shift = 0;
  const hunks = edit.hunks.map((hunk) => {
    const line = hunk.line + shift;
    shift += hunk.new.length - hunk.old.length;
    return { ...hunk, line, old: hunk.new, new: hunk.old };
  });
  return { origin: { ...edit.origin, digest: edit.after_digest }, after_digest: edit.origin.digest, hunks };
}
