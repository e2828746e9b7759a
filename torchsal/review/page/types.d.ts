/** x, y, and then 0 if it is off the object. */
type Click = number[];
type Point = [number, number];
/** Left, top, right and bottom, as in a slice. */
type Box = [number, number, number, number];
type Status = "accepted" | "rejected" | null;
type Verdict = Status | "corrected";
type Tool = "add" | "remove" | "box";

interface Hints {
  clicks: Click[];
  box: Box | null;
}

/** One object on the screen. Until it has a click or a box, its anchors say where a click could stand: x, y and depth. */
interface Shape {
  outline: string;
  hints: Hints;
  anchors: [number, number, number][];
}

/** What a person has said of a photo. */
interface Correction {
  hints: Hints | { objects: Hints[] } | null;
  status: Status;
}

/** A correction, and the objects that it gives as far as they are known. */
interface Snapshot extends Correction {
  shapes: Shape[];
}

/** A photo as it is on disk. */
interface Stored extends Snapshot {
  name: string;
  width: number;
  height: number;
  confidence: number;
  version: string;
  revision: string;
  isBehind: boolean;
}

/** A photo in the grid. */
interface Entry {
  id: number;
  name: string;
  className: string;
  confidence: number;
  version: string;
  verdict: Verdict;
}

/** Something that the user can do, by a key or a button. */
interface Action {
  keys: string[];
  label: string;
  run: (key: string) => unknown;
}
