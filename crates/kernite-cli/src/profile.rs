//! The table that `--profile` prints.

use std::time::Duration;

use kernite_nn::LayerProfile;

pub fn table(layers: &[LayerProfile]) -> String {
    let names = layers.iter().map(|layer| layer.name.chars().count()).max().unwrap_or(0);
    let operations = layers.iter().map(|layer| layer.operations.len()).max().unwrap_or(0);
    let row = |[name, operation, forward, backward, gradient, change]: [&str; 6]| {
        format!("  {name:names$}  {operation:operations$}  {forward:>10}  {backward:>11}  {gradient:>10}  {change:>13}")
            .trim_end()
            .to_owned()
    };
    let time = |time: Option<Duration>| time.map(|time| format!("{:.3}", time.as_secs_f64() * 1e3)).unwrap_or_default();
    let size = |size: Option<f64>| size.map(|size| format!("{size:.2e}")).unwrap_or_default();
    let mut rows = vec![row(["layer", "operations", "forward ms", "backward ms", "gradient²", "weight change"])];
    for LayerProfile { name, operations, forward, backward, gradient, weight_change, .. } in layers {
        rows.push(row([
            name,
            operations,
            &time(Some(*forward)),
            &time(*backward),
            &size(*gradient),
            &size(*weight_change),
        ]));
    }
    let (forward, backward) =
        (layers.iter().map(|layer| layer.forward).sum(), layers.iter().filter_map(|layer| layer.backward).sum());
    rows.push(row(["total", "", &time(Some(forward)), &time(Some(backward)), "", ""]));
    rows.join("\n")
}
