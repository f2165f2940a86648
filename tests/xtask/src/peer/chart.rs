//! A bar chart in SVG, with a panel for each card and a group of bars for each case.

use std::fmt::{self, Write};

/// The figures of one card: for each case, that of each series.
pub struct Panel {
    pub title: String,
    pub groups: Vec<(String, [f64; SERIES.len()])>,
}

/// Colours that people who confuse red and green can tell apart.
const SERIES: [(&str, &str); 3] = [("libibverbs", "#999"), ("raw", "#0072b2"), ("safe", "#e69f00")];
const PANEL_WIDTH: usize = 220;
const LABEL_WIDTH: usize = 70;
const TOP: usize = 64;
const BAR: usize = 12;
const GROUP: usize = BAR * (SERIES.len() + 1);
/// The room after the longest bar, for its figure.
const FIGURE_WIDTH: usize = 40;

pub fn draw(title: &str, panels: &[Panel]) -> Result<String, fmt::Error> {
    let groups = || panels.iter().flat_map(|panel| &panel.groups);
    let longest = groups().flat_map(|group| group.1).fold(1.0, f64::max);
    let cases = panels.first().map_or(&[][..], |panel| &panel.groups);
    let (width, height) = (LABEL_WIDTH + PANEL_WIDTH * panels.len(), TOP + GROUP * cases.len());
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='11'>\n<rect width='100%' height='100%' fill='#fff'/>\n"
    );
    writeln!(svg, "<text x='8' y='18' font-size='14'>{title}</text>")?;
    for (index, (name, colour)) in SERIES.iter().enumerate() {
        let x = 8 + 90 * index;
        writeln!(svg, "<text x='{x}' y='36'><tspan fill='{colour}'>■</tspan> {name}</text>")?;
    }
    for (row, (case, _)) in cases.iter().enumerate() {
        writeln!(svg, "<text x='8' y='{}'>{case}</text>", TOP + GROUP * row + 2 * BAR - 2)?;
    }
    for (column, panel) in panels.iter().enumerate() {
        let x = LABEL_WIDTH + PANEL_WIDTH * column;
        writeln!(svg, "<text x='{x}' y='{}' font-weight='bold'>{}</text>", TOP - 6, panel.title)?;
        for (row, (_, figures)) in panel.groups.iter().enumerate() {
            for (index, (figure, (_, colour))) in figures.iter().zip(SERIES).enumerate() {
                let y = TOP + GROUP * row + BAR * index;
                let long = (figure / longest * (PANEL_WIDTH - FIGURE_WIDTH) as f64) as usize;
                write!(svg, "<rect x='{x}' y='{y}' width='{long}' height='10' fill='{colour}'/>")?;
                writeln!(svg, "<text x='{}' y='{}'>{figure:.0}</text>", x + long + 4, y + 9)?;
            }
        }
    }
    Ok(svg + "</svg>\n")
}
