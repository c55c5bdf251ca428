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
const config = {
  displaylogo: false,
  typesetMath: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
  toImageButtonOptions: { format: "svg", filename: "figure" },
};
const plots = [...document.querySelectorAll(".plot")];

function draw(plot) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  if (plot.layout?.width !== size.width) {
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
  });
}
