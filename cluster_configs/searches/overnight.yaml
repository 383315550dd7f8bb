# Short trials for eight hours, with the proof at the length of the final training.
time: 8h
epochs: 40
final_epochs: 100
slots: 8
