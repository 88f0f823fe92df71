default: {}
