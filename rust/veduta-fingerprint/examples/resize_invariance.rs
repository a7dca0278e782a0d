//! The same image at two sizes has nearly the same fingerprint.

use veduta_fingerprint::compute_fingerprint;

fn render_sinusoid(side: usize) -> Vec<u8> {
    let sample_wave = |position: usize| ((position as f32 + 0.5) / side as f32 * 20.0).sin();
    (0..side * side)
        .map(|i| (128.0 + 100.0 * sample_wave(i % side) * sample_wave(i / side)) as u8)
        .collect()
}

fn main() -> veduta_kernels::Result<()> {
    let large = compute_fingerprint(&render_sinusoid(500), 500, 1)?;
    let small = compute_fingerprint(&render_sinusoid(123), 123, 1)?;
    let difference = large.iter().zip(small).map(|(a, b)| a.abs_diff(b)).max();
    println!("largest difference: {} of 255", difference.unwrap_or(0));
    Ok(())
}
