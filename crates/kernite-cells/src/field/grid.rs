//! Finding the points near a point, in time that does not grow with the field.

use crate::network::starts;

#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    pub position: [f32; 3],
    pub reach: f32,
    pub id: u32,
}

impl Point {
    pub fn reaches(&self, other: &Self) -> bool {
        let [x, y, z] = [0, 1, 2].map(|axis| self.position[axis] - other.position[axis]);
        x * x + y * y + z * z < self.reach * self.reach && self.id != other.id
    }
}

/// Points sorted into boxes over the cube around the unit ball. Those outside it go to the nearest box.
pub(super) struct Grid {
    pub points: Vec<Point>,
    starts: Vec<u32>,
    side: usize,
}

impl Grid {
    /// No box is narrower than `reach`.
    pub fn new(points: &[Point], reach: f64) -> Self {
        let side = (1.999 / reach).min((points.len() as f64).cbrt() * 1.5).max(1.0) as usize;
        let mut grid = Self { points: vec![Point::default(); points.len()], starts: Vec::new(), side };
        let boxes = Vec::from_iter(points.iter().map(|point| grid.index(grid.coordinates(point))));
        let mut next = starts(side.pow(3), boxes.iter().copied());
        grid.starts = next.clone();
        for (point, index) in points.iter().zip(boxes) {
            grid.points[next[index] as usize] = *point;
            next[index] += 1;
        }
        grid
    }

    /// The points that `centre` reaches, those in its own row of boxes first.
    pub fn reached(&self, centre: &Point) -> impl Iterator<Item = &Point> {
        let [x, y, z] = self.coordinates(centre);
        let near = move |at: usize| [at, at.wrapping_sub(1), at + 1].into_iter().filter(move |&at| at < self.side);
        let rows = near(x).flat_map(move |x| near(y).map(move |y| (x, y))).map(move |(x, y)| {
            let (first, last) =
                (self.index([x, y, z.saturating_sub(1)]), self.index([x, y, (z + 1).min(self.side - 1)]));
            &self.points[self.starts[first] as usize..self.starts[last + 1] as usize]
        });
        rows.flatten().filter(move |other| centre.reaches(other))
    }

    fn coordinates(&self, point: &Point) -> [usize; 3] {
        point.position.map(|at| (((f64::from(at) + 1.0) * 0.5 * self.side as f64) as usize).min(self.side - 1))
    }

    fn index(&self, [x, y, z]: [usize; 3]) -> usize {
        (x * self.side + y) * self.side + z
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn the_grid_finds_what_trying_all_pairs_does() {
        let mut random = Random::new(1);
        for (count, reach) in [(1, 0.1), (60, 3.0), (900, 0.21), (900, 0.01)] {
            let mut point = |id| Point { position: random.point([0.0; 3], 1.3), reach: reach as f32, id };
            let points = Vec::from_iter((0..count).map(&mut point));
            let grid = Grid::new(&points, reach);
            for centre in &points {
                let mut found = Vec::from_iter(grid.reached(centre).map(|other| other.id));
                found.sort();
                assert!(points.iter().filter(|other| centre.reaches(other)).map(|other| other.id).eq(found));
            }
        }
    }
}
