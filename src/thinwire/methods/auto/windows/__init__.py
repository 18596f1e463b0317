"""Newton's method on a window of a path's strengths at once, which share their passes, Hessians and rounds."""
