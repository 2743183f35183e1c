// A parser for CSV and other delimited text.

const DELIMITERS = ["\t", ";", ",", "|"];
const SAMPLE_ROW_COUNT = 20;

/** Parses up to `maxRows` rows. The delimiter is detected, since a .csv file may use semicolons or tabs. */
export function parseDelimited(text, maxRows) {
  const [hint, declaredDelimiter] = /^sep=(.)\r?\n/.exec(text) ?? [""];
  const body = text.slice(hint.length);
  const scores = DELIMITERS.map((delimiter) => scoreSample(parseRows(body, delimiter, SAMPLE_ROW_COUNT)));
  return parseRows(body, declaredDelimiter ?? DELIMITERS[scores.indexOf(Math.max(...scores))], maxRows);
}

/** Returns the largest number of rows that have the same field count, ignoring rows with one field. */
function scoreSample(sample) {
  const widths = sample.map((row) => row.length).filter((width) => width > 1);
  return Math.max(0, ...widths.map((width) => widths.filter((other) => other === width).length));
}

function parseRows(text, delimiter, maxRows) {
  const parsedRows = [];
  let [row, field, isQuoted] = [[], "", false];
  const endField = () => {
    row.push(field);
    field = "";
  };
  const endRow = () => {
    endField();
    if (row.length > 1 || row[0]) parsedRows.push(row);
    row = [];
  };
  for (let index = 0; index < text.length && parsedRows.length < maxRows; index++) {
    const character = text[index];
    if (isQuoted) {
      if (character !== '"') field += character;
      else if (text[index + 1] === '"') field += text[index++];
      else isQuoted = false;
    } else if (character === '"' && !field) isQuoted = true;
    else if (character === delimiter) endField();
    else if (character === "\n" || character === "\r") endRow();
    else field += character;
  }
  endRow();
  return parsedRows;
}
