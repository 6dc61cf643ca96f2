from tapp_dspy.cli import main

main()
