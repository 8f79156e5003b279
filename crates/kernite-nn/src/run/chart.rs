//! Line charts as SVG.

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 260.0;
/// The plot's left, right, top and bottom edges.
const EDGES: [f64; 4] = [56.0, WIDTH - 16.0, 40.0, HEIGHT - 40.0];
const COLOURS: [&str; 2] = ["#1f6fb2", "#d1660f"];

/// Named series of one value for each epoch, from 1.
pub(super) fn chart(title: &str, series: &[(&str, Vec<f64>)]) -> String {
    let [left, right, top, bottom] = EDGES;
    let values = || series.iter().flat_map(|(_, values)| values.iter().copied());
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
    let step = round_step((most - least).max(most.abs() * 0.01).max(1e-9) / 4.0);
    let (low, high) = ((least / step).floor(), (most / step).floor() + 1.0);
    let epochs = series[0].1.len();
    let x = |epoch: usize| left + (right - left) * (epoch as f64 - 0.5) / epochs as f64;
    let y = |value: f64| bottom - (bottom - top) * (value / step - low) / (high - low);

    let mut svg = format!(
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img"><text x="{left}" y="22" class="title">{title}</text>"#
    );
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    for tick in (low as i64..=high as i64).map(|tick| tick as f64 * step) {
        let (y, label) = (y(tick), if step < 1e5 { format!("{tick:.decimals$}") } else { format!("{tick:.2e}") });
        svg += &format!(
            r#"<path d="M{left} {y:.1}H{right}" class="grid"/><text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
            left - 6.0,
            y + 4.0
        );
    }
    let every = round_step((epochs as f64 / 10.0).max(1.0)) as usize;
    let labels = (every..=epochs).step_by(every).map(|epoch| (x(epoch), bottom + 16.0, epoch.to_string()));
    for (x, y, label) in labels.chain([((left + right) / 2.0, HEIGHT - 6.0, "epoch".into())]) {
        svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#);
    }
    for (index, ((name, values), colour)) in series.iter().zip(COLOURS).enumerate() {
        let points = || (1..).zip(values).map(|(epoch, &value)| (x(epoch), y(value)));
        let line: String = points().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        svg += &format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#);
        svg.extend(
            points()
                .filter(|_| epochs <= 50)
                .map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)),
        );
        let legend = right - 56.0 * (series.len() - 1 - index) as f64;
        svg += &format!(r#"<text x="{legend}" y="22" text-anchor="end" style="fill:{colour}">● {name}</text>"#);
    }
    svg + "</svg>"
}

/// The least of 1, 2 or 5 times a power of ten that is at least `step`.
fn round_step(step: f64) -> f64 {
    let power = 10f64.powf(step.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|&round| round >= step).unwrap_or(10.0 * power)
}
