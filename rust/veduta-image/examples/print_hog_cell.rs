//! Prints the nine undirected HOG values of a cell in an image of vertical stripes.

use veduta_image::{ImageView, hog};

fn main() -> veduta_kernels::Result<()> {
    let pixels: Vec<u8> = (0..64 * 64)
        .map(|index| if index % 8 < 4 { 40 } else { 200 })
        .collect();
    let grid = hog::compute_hog(ImageView::new(&pixels, 64, 64, 1)?, 8)?;
    println!(
        "{:?} cells; the first holds {:?}",
        grid.shape(),
        &grid.values()[18..27]
    );
    Ok(())
}
