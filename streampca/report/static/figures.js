// Draws figures as streampca.report describes them. Text enters the page only through textContent.
"use strict";

const PLOT_OPTIONS = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const TOUCH = matchMedia("(pointer: coarse)").matches;
const SIDES = [[0, -1], [0, 1], [1, 0], [-1, 0], [1, -1], [-1, -1], [1, 1], [-1, 1]];

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Only the browser knows how much room there is. Each name takes the first side of its point where it covers no other
// name and no named point. Zooming in brings back those that found none.
function placeNames(plot) {
  const names = [...plot.querySelectorAll(".textpoint")];
  if (!names.length) return;
  for (const name of names) name.style.translate = "";
  const marks = new Map([...names[0].closest(".trace").querySelectorAll(".point")].map((mark) => [mark.__data__, mark]));
  const [frame, boxes] = [boxOf(plot), names.map(boxOf)];
  const points = names.map((name) => ({ ...boxOf(marks.get(name.__data__) ?? name), wide: 3, high: 3 }));
  const taken = [...points];
  names.forEach((name, index) => {
    const [{ x, y }, box] = [points[index], boxes[index]];
    const [wide, high] = [box.wide + 1, 5];
    const free = SIDES.map(([right, down]) => ({ x: x + right * (wide + 4), y: y + down * (high + 5), wide, high })).find(
      (side) => Math.abs(side.x - frame.x) + wide < frame.wide && !taken.some((other) => overlap(side, other)),
    );
    name.style.visibility = free ? "" : "hidden";
    if (!free) return;
    name.style.translate = `${free.x - box.x}px ${free.y - box.y}px`;
    taken.push(free);
  });
}

// Its middle, and half of its width and height.
function boxOf(node) {
  const { x, y, width, height } = node.getBoundingClientRect();
  return { x: x + width / 2, y: y + height / 2, wide: width / 2, high: height / 2 };
}

function overlap(a, b) {
  return Math.abs(a.x - b.x) < a.wide + b.wide && Math.abs(a.y - b.y) < a.high + b.high;
}

// A map has one scale for both axes and reaches farthest along PC1, so on a phone that runs up the page.
function upright(figure, width) {
  const { xaxis, yaxis: { scaleanchor, ...yaxis }, height } = figure.layout;
  if (!scaleanchor || width >= height) return figure;
  const data = figure.data.map((trace) => ({ ...trace, x: trace.y, y: trace.x }));
  return { data, layout: { ...figure.layout, xaxis: yaxis, yaxis: { ...xaxis, scaleanchor } } };
}

// Figures that are already there are updated in place, so that a reader's zoom stays.
function drawFigures(holder, figures) {
  const old = new Map([...holder.children].map((card) => [card.dataset.name, card]));
  const cards = figures.map((figure) => {
    const card = old.get(figure.name) ?? element("figure", "", figure.wide ? "wide" : "");
    if (!old.delete(figure.name)) {
      card.dataset.name = figure.name;
      card.append(element("h3"), element("div", "", "plot"), element("figcaption"));
    }
    card.querySelector("h3").textContent = figure.title;
    card.querySelector("figcaption").textContent = figure.caption;
    card.querySelector(".plot").style.height = `${figure.layout.height}px`;
    return card;
  });
  for (const card of old.values()) {
    Plotly.purge(card.querySelector(".plot"));
    card.remove();
  }
  if (cards.some((card, index) => card !== holder.children[index])) holder.append(...cards);
  return Promise.all(
    figures.map(async (given, index) => {
      const figure = upright(given, holder.clientWidth);
      // On a touch screen, dragging must scroll the page.
      const layout = { ...figure.layout, height: undefined, uirevision: "kept", dragmode: TOUCH ? false : "zoom" };
      const options = TOUCH ? { ...PLOT_OPTIONS, displayModeBar: false } : PLOT_OPTIONS;
      const plot = await Plotly.react(cards[index].querySelector(".plot"), figure.data, layout, options);
      plot.removeAllListeners("plotly_afterplot");
      plot.on("plotly_afterplot", () => placeNames(plot));
      placeNames(plot);
    }),
  );
}

async function drawReport() {
  for (const holder of document.querySelectorAll(".figures")) {
    await drawFigures(holder, JSON.parse(holder.nextElementSibling.textContent));
  }
  document.body.dataset.drawn = "yes";
}
