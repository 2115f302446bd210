// Draws the figures that page.cc embeds. Text from the trace enters the page only as text nodes.
'use strict';

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId('data').textContent);
const tagged = data.tags.rows.some((row) => row.largest.tag);
const LEFT = 74;  // Room for the labels of a vertical axis.

const sum = (values) => values.reduce((a, b) => a + b, 0);
const number = (value) => value.toLocaleString('en-US', {maximumFractionDigits: 2});
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? '' : 's'}`;
const colour = (group) => `var(--g${group})`;
const tagName = (tag) => tag || 'no tag';

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= base && unit < units.length - 1; ++unit) value /= base;
  return `${number(value)} ${units[unit]}`;
}
const size = (bytes) => scaled(bytes, 1024, ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB']);
const duration = (ns) => scaled(ns, 1000, ['ns', 'µs', 'ms', 's']);

// Steps that split `range` into at most about `parts`, and are round in bytes or in decimal.
const binaryStep = (range, parts) => Math.max(1, 2 ** Math.ceil(Math.log2(range / parts)));
function decimalStep(range, parts) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, range / parts)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= range / parts);
}

function add(parent, name, attributes = {}, ...children) {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return parent.appendChild(element);
}

function addLabel(parent, text, background) {
  const label = add(parent, 'span', {class: 'label', title: text});
  if (background) add(label, 'i', {style: `background: ${background}`});
  label.append(text);
}

function addTip(element, describe) {
  const tip = byId('tip');
  element.onpointermove = (event) => {
    tip.hidden = false;
    tip.textContent = describe(event).join('\n');
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  };
  element.onpointerleave = () => { tip.hidden = true; };
}

// Buttons for the keys of `options`. Returns a function that gives the chosen value.
function addChoice(id, options) {
  let chosen = Object.keys(options)[0];
  const buttons = Object.keys(options).map((name) => add(byId(id), 'button', {}, name));
  const show = () => buttons.forEach((b) => b.setAttribute('aria-pressed', b.textContent === chosen));
  for (const button of buttons) {
    button.onclick = () => {
      chosen = button.textContent;
      show();
      drawCharts();
    };
  }
  show();
  return () => options[chosen];
}

function clearChart(id, height) {
  const svg = byId(id);
  svg.replaceChildren();
  svg.setAttribute('height', height);
  return [svg, svg.getBoundingClientRect().width];
}

// Draws grid lines for values up to `most`, and returns the scale.
function addVerticalAxis(svg, width, bottom, most, step, format) {
  const y = (value) => bottom - (value / Math.max(most, 1)) * (bottom - 18);
  for (let value = 0; value <= most; value += step) {
    add(svg, 'line', {class: 'grid', x1: LEFT, x2: width, y1: y(value), y2: y(value)});
    add(svg, 'text', {x: LEFT - 8, y: y(value) + 4, 'text-anchor': 'end'}, format(value));
  }
  return y;
}

function drawTimeline({samples, format}) {
  const bottom = 226;
  const [svg, width] = clearChart('timeline', bottom + 22);
  const end = Math.max(samples.at(-1).at, 1);
  const most = Math.max(data.atPeak.bytes, data.peakReserved);
  const x = (at) => LEFT + (at / end) * (width - LEFT);
  const y = addVerticalAxis(svg, width, bottom, most, binaryStep(most, 6), size);
  for (let at = 0; at <= end; at += decimalStep(end, width / 120)) {
    const anchor = x(at) > width - 30 ? 'end' : 'middle';
    add(svg, 'text', {x: x(at), y: bottom + 16, 'text-anchor': anchor}, format(at));
  }

  // Bytes change in steps, so each value holds until the next sample.
  const steps = (value) =>
    `M${LEFT},${bottom}${samples.map((s) => `H${x(s.at)}V${y(value(s))}`).join('')}H${width}`;
  const reserved = steps((s) => s.reserved);
  add(svg, 'path', {class: 'idle', d: `${reserved}V${bottom}`});
  for (let group = data.groups.length - 1; group >= 0; --group) {
    const stacked = steps((s) => sum(s.live.slice(0, group + 1)));
    add(svg, 'path', {fill: colour(group), d: `${stacked}V${bottom}`});
  }
  if (data.peakReserved) add(svg, 'path', {class: 'outline', d: reserved});

  const addMarker = (line, style) => {
    const at = x((samples.find((s) => s.line >= line) ?? samples.at(-1)).at);
    add(svg, 'line', {class: style, x1: at, x2: at, y1: 12, y2: bottom});
    return at;
  };
  for (const refusal of data.refusals.rows) addMarker(refusal.line, 'refusal');
  add(svg, 'text', {x: addMarker(data.peakLine, 'marker'), y: 8, 'text-anchor': 'middle'}, 'peak');

  addTip(svg, (event) => {
    const pointer = event.clientX - svg.getBoundingClientRect().left;
    const sample = samples.findLast((s) => x(s.at) <= pointer) ?? samples[0];
    return [
      `line ${number(sample.line)}: ${size(sum(sample.live))} live` +
          (data.peakReserved ? `, ${size(sample.reserved)} reserved` : ''),
      ...data.groups.map((name, group) => `${tagName(name)}: ${size(sample.live[group])}`),
    ];
  });
}

function describeRun({address, amount, largest}) {
  return [
    `${size(amount.bytes)} at ${address}`,
    ...(amount.blocks > 1 ? [`${number(amount.blocks)} small blocks; the largest:`] : []),
    `${largest.kind} memory from line ${number(largest.line)}`,
    largest.tag || data.groups[largest.group],
  ];
}

function drawMap() {
  const [rows, pitch, height] = [8, 19, 16];
  const [svg, width] = clearChart('map', rows * pitch);
  const rowBytes = Math.max(data.map.at(-1).offset + data.map.at(-1).length, 1) / rows;
  const scale = (width - LEFT) / rowBytes;
  for (let row = 0; row < rows; ++row) {
    add(svg, 'rect', {class: 'idle', x: LEFT, y: row * pitch, width: width - LEFT, height});
    add(svg, 'text', {x: LEFT - 8, y: row * pitch + 12, 'text-anchor': 'end'},
        size(Math.round(row * rowBytes)));
  }
  for (const run of data.map) {
    const pieces = add(svg, 'g', {class: 'mark', fill: colour(run.largest.group)});
    addTip(pieces, () => describeRun(run));
    const first = Math.floor(run.offset / rowBytes);
    for (let row = first; row < rows && row * rowBytes < run.offset + run.length; ++row) {
      const from = Math.max(run.offset - row * rowBytes, 0) * scale;
      const to = Math.min(run.offset + run.length - row * rowBytes, rowBytes) * scale;
      const seam = to - from > 3 ? 0.6 : 0;  // Shows where a block ends and the next begins.
      add(pieces, 'rect', {x: LEFT + from, y: row * pitch, width: to - from - seam, height});
      if (run.jump && row === first) {
        add(svg, 'path', {class: 'outline', d: `M${LEFT + from},${row * pitch - 1}v${height + 2}`});
      }
    }
  }
  byId('map-note').textContent = 'grey is free' +
      (data.map.some((run) => run.jump) ? '; a dark line skips addresses that hold no block' : '');
}

function drawSizes({key, step, format}) {
  const bottom = 208;
  const [svg, width] = clearChart('sizes', bottom + 22);
  const first = data.sizes.findIndex((bin) => bin.blocks);
  const bins = data.sizes.slice(first, data.sizes.findLastIndex((bin) => bin.blocks) + 1);
  const most = Math.max(...bins.map((bin) => bin[key]));
  const y = addVerticalAxis(svg, width, bottom, most, step(most, 5), format);
  const pitch = Math.min((width - LEFT) / bins.length, 70);
  bins.forEach((bin, i) => {
    const limit = 2 ** (first + i);
    const height = bin.blocks ? Math.max(bottom - y(bin[key]), 1) : 0;
    const x = LEFT + i * pitch;
    const bar = add(svg, 'rect', {
      class: 'mark', fill: colour(0), x: x + 1, y: bottom - height, width: pitch - 2, height,
    });
    addTip(bar, () => [
      `above ${size(Math.floor(limit / 2))}, up to ${size(limit)}`,
      `${counted(bin.blocks, 'request')}, ${size(bin.bytes)} in all`,
    ]);
    if (i % Math.ceil(64 / pitch) === 0) {
      add(svg, 'text', {x: x + pitch / 2, y: bottom + 16, 'text-anchor': 'middle'}, size(limit));
    }
  });
}

// `columns` maps each heading to a function that gives a row's text, or fills its cell.
function fillTable(id, {count, rows}, columns) {
  if (!count) return add(byId(id), 'p', {}, 'None.');
  const table = add(byId(id), 'table');
  const head = add(table, 'tr');
  for (const heading of Object.keys(columns)) add(head, 'th', {}, heading);
  for (const row of rows) {
    const line = add(table, 'tr');
    for (const fill of Object.values(columns)) {
      const cell = add(line, 'td');
      cell.append(fill(row, cell) ?? '');
    }
  }
  if (count > rows.length) add(byId(id), 'p', {}, `and ${number(count - rows.length)} more`);
}

function fillTables() {
  const tag = {
    tag: ({largest}, cell) => addLabel(cell, tagName(largest.tag), colour(largest.group)),
  };
  const tagIfAny = tagged ? tag : {};
  const line = (row) => number(row.largest.line);
  const largest = (row) => size(row.largest.bytes);
  fillTable('largest', data.largest, {
    ...tagIfAny,
    'size': largest,
    'requests': (row) => number(row.all.blocks),
    'at the peak': (row) => number(row.atPeak.blocks),
    'first line': line,
  });
  fillTable('tags', data.tags, {
    ...tag,
    'live': (row) => size(row.atPeak.bytes),
    'share': (row) => `${(100 * row.atPeak.bytes / Math.max(data.atPeak.bytes, 1)).toFixed(1)}%`,
    'blocks': (row) => number(row.atPeak.blocks),
    'largest ever': largest,
  });
  fillTable('leaks', data.leaks, {
    ...tagIfAny,
    'in all': (row) => size(row.leaked.bytes),
    'blocks': (row) => number(row.leaked.blocks),
    largest,
    'its line': line,
  });
  fillTable('refusals', data.refusals, {
    tag: (row, cell) => addLabel(cell, tagName(row.tag)),
    line: (row) => number(row.line),
    size: (row) => size(row.bytes),
    reason: (row) => row.reason,
  });
}

function fillHeader() {
  document.title = `${data.title}: usmm report`;
  byId('title').textContent = data.title;
  byId('note').textContent = data.events ? data.note : 'The trace has no events.';
  byId('cut').hidden = !data.cutShort;
  const figure = (name, value, detail) => {
    const card = add(byId('figures'), 'div');
    add(card, 'span', {}, name);
    add(card, 'b', {}, value);
    add(card, 'span', {}, detail);
  };
  figure('Peak live', size(data.atPeak.bytes),
         `${counted(data.atPeak.blocks, 'block')}, at line ${number(data.peakLine)}`);
  if (data.peakReserved) {
    figure('Peak reserved', size(data.peakReserved),
           `${(data.peakReserved / Math.max(data.atPeak.bytes, 1)).toFixed(3)} × peak live`);
  }
  figure('Allocations', number(data.all.blocks),
         `${size(data.all.bytes)} on ${counted(data.streams, 'stream')}`);
  figure('Never freed', size(data.leaked.bytes), counted(data.leaked.blocks, 'block'));
  if (data.refusals.count) figure('Refused', number(data.refusals.count), 'red on the chart');

  data.groups.forEach((name, group) => addLabel(byId('legend'), tagName(name), colour(group)));
  if (data.peakReserved) addLabel(byId('legend'), 'reserved, not live', 'var(--idle)');
}

const axis = addChoice('axes', {
  ...(data.byTime.length ? {'by time': {samples: data.byTime, format: duration}} : {}),
  'by event': {samples: data.byEvent, format: number},
});
const measure = addChoice('measures', {
  requests: {key: 'blocks', step: decimalStep, format: number},
  bytes: {key: 'bytes', step: binaryStep, format: size},
});

function drawCharts() {
  if (!data.events) return;
  drawTimeline(axis());
  if (data.map.length) drawMap();
  drawSizes(measure());
}

const shown = {
  timeline: data.events, sizes: data.events, map: data.map.length, tags: tagged,
  refusals: data.refusals.count,
};
for (const [id, show] of Object.entries(shown)) byId(id).closest('section').hidden = !show;
document.querySelector('main').classList.toggle('untagged', !tagged);
fillHeader();
fillTables();
drawCharts();
addEventListener('resize', drawCharts);
