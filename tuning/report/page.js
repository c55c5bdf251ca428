"use strict";

const axis = {
  automargin: true,
  gridcolor: "#edf1f4",
  linecolor: "#c3ccd4",
  showline: true,
  zeroline: false,
  ticklabelstandoff: 4,
  title: { standoff: 8 },
};
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#3c4a57" },
    margin: { l: 10, r: 14, t: 10, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0 },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    // Dragging would catch a finger that means to scroll.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: axis,
    yaxis: axis,
  },
};
const download = { name: "Download as SVG", icon: Plotly.Icons.camera, click: downloadFigure };
const config = {
  displaylogo: false,
  typesetMath: false,
  modeBarButtons: [[download, "resetScale2d"]],
};
const plots = [...document.querySelectorAll(".plot")];

// The page writes a figure's title and key around it. A file has to hold them itself.
function downloadFigure(plot) {
  const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;");
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const section = plot.closest("section");
  const title = plot.dataset.title || section.querySelector("h2")?.textContent || "Scores";
  const key = JSON.parse(plot.dataset.key).map(([name, color]) => ({
    x: [null], y: [null], name: plain(name), mode: "markers", marker: { color, size: 10 },
  }));
  if (key.length) data.forEach((trace) => (trace.showlegend = false));
  const labelled = {
    ...layout,
    template,
    title: { text: plain(title) },
    margin: { t: 50 },
    legend: { orientation: "v", x: 1.02, y: 1, yanchor: "top" },
    ...(key.length && { showlegend: true }),
  };
  const place = [...section.querySelectorAll(".plot")].indexOf(plot) + 1;
  const words = plot.dataset.title.toLowerCase().match(/[a-z0-9]+/g) ?? [place];
  const filename = [section.id, ...words].join("-");
  const size = { width: Math.max(plot.clientWidth, 560), height: Math.max(plot.clientHeight + 60, 380) };
  Plotly.downloadImage({ data: [...data, ...key], layout: labelled }, { format: "svg", filename, ...size });
}

// The names of a figure's rows may take about half its width, in two lines.
function fitRowNames(data, layout, width) {
  const names = [...new Set(data.flatMap((trace) => trace.y ?? []))].filter((y) => typeof y === "string");
  const most = Math.floor(width / 11);
  if (!names.some((name) => name.length > most)) return;
  const line = new RegExp(`.{1,${most}}(?: |$)|.{1,${most}}[:_=-]|(?:&[^;]*;|.){1,${most}}`, "g");
  const ticktext = names.map((name) => {
    const [first, second, ...rest] = name.match(line);
    return second ? `${first}<br>${second}${rest.length ? "…" : ""}` : first;
  });
  Object.assign(layout.yaxis, { tickvals: names, ticktext, tickfont: { size: 10 } });
}

function draw(plot) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  if (plot.layout?.width !== size.width) {
    fitRowNames(data, layout, size.width);
    Plotly.newPlot(plot, data, { ...layout, ...size, template }, config);
  }
}

// One at a time, so that the page can be read while the later figures are drawn.
const sizes = new ResizeObserver((changes) => {
  for (const { target } of changes) setTimeout(draw, 0, target);
});
plots.forEach((plot) => sizes.observe(plot));

for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    document.body.classList.toggle("printing", event === "beforeprint");
    plots.forEach(draw);
    // A table that is too wide for the paper shrinks, so that no number has to break.
    for (const table of document.querySelectorAll("table")) {
      table.style.zoom = 1;
      if (event === "beforeprint") table.style.zoom = Math.min(1, table.parentElement.clientWidth / table.offsetWidth);
    }
  });
}

// A click on a heading sorts by its column, and another reverses that. Blanks stay last.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const shown = body.querySelectorAll("tr:not(.more)").length;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const numeric = heading.classList.contains("number");
  const rows = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    const value = numeric ? parseFloat(text.replace("−", "-").replace(/[,<>]/g, "")) : text;
    return { row, value, blank: numeric ? Number.isNaN(value) : !text };
  });
  const compare = numeric ? (a, b) => a - b || 0 : new Intl.Collator("en", { numeric: true }).compare;
  rows.sort((a, b) => a.blank - b.blank || sign * compare(a.value, b.value));
  rows.forEach(({ row }, place) => body.appendChild(row).classList.toggle("more", place >= shown));
}
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
