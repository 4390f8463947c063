// Draws figures as streampca.report describes them. Text enters the page only through textContent.
"use strict";

const PLOT_OPTIONS = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const TOUCH = matchMedia("(pointer: coarse)").matches;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Only the browser knows how much room there is. Zooming in brings hidden names back.
function hideCoveredNames(plot) {
  const taken = [];
  for (const name of plot.querySelectorAll(".textpoint")) {
    const box = name.getBoundingClientRect();
    const covered = taken.some((o) => box.left < o.right && o.left < box.right && Math.abs(box.top - o.top) < 9);
    name.style.visibility = covered ? "hidden" : "";
    if (!covered) taken.push(box);
  }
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
    figures.map(async (figure, index) => {
      // On a touch screen, dragging must scroll the page.
      const layout = { ...figure.layout, height: undefined, uirevision: "kept", dragmode: TOUCH ? false : "zoom" };
      const options = TOUCH ? { ...PLOT_OPTIONS, displayModeBar: false } : PLOT_OPTIONS;
      const plot = await Plotly.react(cards[index].querySelector(".plot"), figure.data, layout, options);
      plot.removeAllListeners("plotly_afterplot");
      plot.on("plotly_afterplot", () => hideCoveredNames(plot));
      hideCoveredNames(plot);
    }),
  );
}

async function drawReport() {
  for (const holder of document.querySelectorAll(".figures")) {
    await drawFigures(holder, JSON.parse(holder.nextElementSibling.textContent));
  }
  document.body.dataset.drawn = "yes";
}
