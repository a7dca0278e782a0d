//! Fits the occluded background model to histograms from two prototypes, each with one occluded
//! bin, and prints the masks that identify that bin.

use veduta_kernels::{Monitor, Result};
use veduta_mixture::{BackgroundSettings, Initialisation, OccludedBackground, fit_background};

const PROTOTYPES: [[f32; 6]; 2] = [
    [0.1, 0.4, 0.3, 0.1, 0.05, 0.05],
    [0.3, 0.05, 0.05, 0.2, 0.1, 0.3],
];

fn main() -> Result<()> {
    let generate_histogram = |index: usize| {
        let mut histogram = PROTOTYPES[index % 2];
        histogram[index / 2 % 6] = 0.75 + 0.25 * (index as f32).sin();
        histogram
    };
    let histograms: Vec<f32> = (0..600).flat_map(generate_histogram).collect();
    let settings = BackgroundSettings {
        prototype_count: 2,
        max_iter: 50,
        tol: 1e-4,
        n_init: 3,
        min_deviation: 0.01,
        use_masks: true,
        initialisation: Initialisation::Robust,
        seed: 0,
    };
    let mixture = fit_background(&histograms, 6, &settings, &Monitor::default())?.mixture;
    println!(
        "prototypes: {:.2?}",
        mixture.means.chunks(6).collect::<Vec<_>>()
    );
    let masks = OccludedBackground::new(&mixture)?.compute_masks(&generate_histogram(4))?;
    println!(
        "masks of {:.2?}: {:.2?}",
        generate_histogram(4),
        masks.chunks(6).collect::<Vec<_>>()
    );
    Ok(())
}
