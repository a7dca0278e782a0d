//! Extracts a HOG patch from an image, and locates it again by using it as a detector.

use veduta_detect::{Descriptors, Detectors};
use veduta_image::{ImageView, WindowShape, Windows, hog};
use veduta_kernels::matmul::Matrix;

fn main() -> veduta_kernels::Result<()> {
    let is_in_disc = |index: i32| (index % 200 - 140).pow(2) + (index / 200 - 60).pow(2) < 400;
    let pixels: Vec<u8> = (0..200 * 160)
        .map(|index| if is_in_disc(index) { 220 } else { 30 })
        .collect();
    let grid = hog::compute_hog(ImageView::new(&pixels, 200, 160, 1)?, 8)?;
    let photo = Descriptors::from_windows(Windows::new(
        &[grid],
        WindowShape {
            size: 6,
            stride: 1,
            band_count: 1,
        },
    )?);
    let (boxes, source_window) = (photo.windows().boxes(), 4 * 20 + 14);
    let patch = photo.dequantise_window(source_window);
    let best =
        Detectors::new(Matrix::from_rows(&patch, patch.len()), 6, 0)?.find_best_per_band(&photo)?;
    println!(
        "extracted from {:?}, detected at {:?}",
        boxes[source_window], boxes[best.windows[0] as usize]
    );
    Ok(())
}
