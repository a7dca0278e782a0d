//! Separates one positive point from a circle of negatives.

use veduta_kernels::Monitor;
use veduta_kernels::Result;
use veduta_linear::{ExemplarSettings, fit_exemplar};

fn main() -> Result<()> {
    let ring: Vec<[f32; 2]> = (0..360)
        .map(|degrees| (degrees as f32).to_radians().sin_cos().into())
        .collect();
    let negatives: Vec<&[f32]> = ring.iter().map(|point| &point[..]).collect();
    let settings = ExemplarSettings {
        positive_cost: 10.0,
        negative_cost: 10.0,
        tolerance: 1e-4,
    };
    let detector = fit_exemplar(&[&[3.0, 0.0]], &negatives, settings, &Monitor::default())?;
    // The widest margin lies between x = 1 and x = 3: w = (1, 0) and b = −2.
    println!("w = {:.2?}, b = {:.2}", detector.weights, detector.bias);
    Ok(())
}
